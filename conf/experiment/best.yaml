# @package _global_
# ResNet50 from scratch with mixup and CutMix, aimed at over 80% on CIFAR-100: hours an arm on a GPU. Unmeasured.
augment:
  mixup: 1.0
  cutmix: 1.0
optimizer:
  warmup: 0.067  # 20 epochs
epochs: 300
