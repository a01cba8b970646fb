# A trained model loses 50% of its convolution weights, and the rest are refitted: add model.weights=...
name: compress_50
sparsity: 0.5
compress: true
tolerance: 1.0
