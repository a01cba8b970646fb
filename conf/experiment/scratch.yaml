# @package _global_
# torchvision's untouched ResNet50 from random weights on all of CIFAR-100: under two hours an arm on one slow core.
defaults:
  - override /optimizer: muon

model:
  stem: imagenet
  residual_gain: 0.1
augment:
  crop: 1
  cutout: 0
optimizer:
  lr: 2.0e-2
  schedule: linear
  warmup: 0.1
  arguments:
    max_rank: 256  # on a CPU, orthogonalising the last stage costs more time than it saves
epochs: 5
batch_size: 256
