# @package _global_
# ResNet50 from scratch in one cycle, aimed at 77% on CIFAR-100 in under 8 minutes an arm on an H100. Unmeasured.
model:
  residual_gain: 0.1  # at 1, a short warm-up ends in a spike of the loss that a short run does not recover from
optimizer:
  # Their product for each image is the default recipe's. The decay takes half of the rise, to spare the classifier.
  lr: 0.2
  weight_decay: 1.0e-3
  warmup: 0.2
epochs: 60
batch_size: 512
