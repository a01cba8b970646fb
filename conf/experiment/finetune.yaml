# @package _global_
# The strong recipe for a CPU: experiment=cpu at 64 pixels and a lower rate. Under an hour an arm on two cores.
defaults:
  - override /optimizer: adamw

model:
  stem: imagenet
  weights: timm/resnet50.a1_in1k
data:
  resize: 64
augment:
  crop: 2
  cutout: 0
optimizer:
  lr: 1.0e-3
  warmup: 0.1
epochs: 2
