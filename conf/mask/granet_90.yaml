# GraNet: gradual pruning, with regrowth by gradient (Liu et al. 2021).
name: granet_90
sparsity: 0.9
schedule: granet
tolerance: 3.0
