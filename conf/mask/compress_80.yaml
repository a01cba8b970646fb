# A trained model loses 80% of its convolution weights, and the rest are refitted: add model.weights=...
name: compress_80
sparsity: 0.8
compress: true
tolerance: 6.0
