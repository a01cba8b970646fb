# A trained model loses 90% of its convolution weights, and the rest are refitted: add model.weights=...
name: compress_90
sparsity: 0.9
compress: true
tolerance: 18.0
