# @package _global_
# experiment=finetune for a model that is trained already, with rates that suit the size of its weights.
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
  lr: 7.0e-3
  relative: true
  warmup: 0.1
epochs: 2
