# AC/DC: sparse and dense phases alternate (Peste et al. 2021).
name: acdc_90
sparsity: 0.9
schedule: acdc
tolerance: 3.0
