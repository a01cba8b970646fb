# @package _global_
# ResNet50 from scratch in one cycle, aimed at 77% on CIFAR-100 in under 8 minutes an arm on an H100. Unmeasured.
defaults:
  - override /optimizer: muon

model:
  residual_gain: 0.1  # at 1, a short warm-up ends in a spike of the loss that a short run does not recover from
optimizer:
  lr: 1.0e-2  # half of experiment=scratch's, for six times its steps
  schedule: linear
  warmup: 0.1
epochs: 60
batch_size: 512
