# Half of the channels of each coupled group: about three quarters of the weights.
name: channel_50
sparsity: 0.5
score: noise_taylor  # on trained weights, magnitude ranks channels worse than chance does
budget: uniform
pattern: channel
tolerance: 3.0
