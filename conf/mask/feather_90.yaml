# Feather: dense weights train through a threshold between soft and hard (Georgoulakis et al. 2023).
name: feather_90
sparsity: 0.9
schedule: feather
tolerance: 3.0
