# Every key, with its default. The groups below override parts of it, and the command line overrides both.
defaults:
  - _self_
  - mask: magnitude_50
  - model: resnet50
  - data: cifar100
  - optimizer: sgd
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mask:
  name: ???
  sparsity: 0.0        # share of the weights to remove
  # Each of the four choices is a registered name, or your own as `file.py:name` or `package.module:name`.
  score: magnitude
  budget: global
  pattern: unstructured
  schedule: fixed
  layers: {}           # layer pattern -> sparsity, in place of the budget
  exclude: []          # layers that stay stock
  linear: false        # mask nn.Linear too
  path: null           # read the masks from this file instead
  compress: false      # prune and refit model.weights with maskconv.compress, in place of score, budget and schedule
  score_batches: 4     # batches for the scores that need data
  iterations: null     # rounds of scoring and pruning; null is 100 for SynFlow, else 1
  tolerance: 1.0       # points of top-1 that the run may lose against its baseline
  # Settings of the schedule; null is the schedule's default. Times are shares of the training.
  start: null          # end of the dense warm-up
  end: null
  every: null          # steps between updates
  drop: null
  rounds: null
  rewind: null
  rewind_to: null
  # Distillation.
  teacher: null        # baseline: this seed's finished stock run; start: model.weights; or a file of weights
  teacher_weight: 0.9  # the teacher's share of the loss; the labels have the rest
  temperature: 4.0
  feature_weight: 0.0  # of the error in the last linear layer's input, against the teacher's; 0 is off
  # Custom convolutions.
  transform: null      # binary, binary_scaled, or int2 to int8
  quadratic: []        # layers that become QuadraticConv2d
  conv: null           # your own Function or layer, which then computes every convolution

model:
  name: ???            # a classifier of torchvision or timm, resnet20, 32 or 56, or your own
  arguments: {}        # for its constructor, beside num_classes
  stem: cifar          # cifar: 3x3 and no max-pool; imagenet: the untouched network
  weights: null        # a torchvision weight name, a .pth or .safetensors file, or a Hugging Face repository
  residual_gain: 1.0   # starting scale of each residual block's last norm, in a ResNet without `weights`

data:
  name: ???
  root: null           # else MASKCONV_DATA, else the user's cache and a download
  train_limit: null    # a class-balanced sample
  test_limit: null
  image_size: 32       # side at which your own images are decoded
  resize: null         # side to which each batch is scaled, after augmentation
  validation: 0.0      # share of the training images held out, to choose between runs by
  stream: null         # decode images as they are needed; null streams your own data above 1 GiB
  workers: null        # processes that decode a stream; null suits the cores
  background: gray     # the colour behind transparent pixels; null ignores transparency
  pixel_range: null    # [black, white] of images with over 8 bits, and of a Dataset's floats; full is the type's range
  spelling: null       # labels that differ only in case or Unicode form: keep them apart, or merge them
  fit: null            # crop takes the central square of a Dataset's non-square tensors

augment:
  crop: 4              # largest shift, in pixels
  flip: true
  cutout: 8            # side of the erased square
  # Each is the alpha of the Beta distribution of the mixing share; 0 is off. With both, each gets half of the batches.
  mixup: 0.0
  cutmix: 0.0
  randaugment: 0       # RandAugment's magnitude, up to 30; 0 is off
  transform: null      # a transform of torchvision.transforms.v2 by name, or your own
  arguments: {}        # for that transform

optimizer:
  name: ???            # sgd, adamw, muon or your own
  arguments: {}        # for its constructor
  lr: ???
  relative: false      # AdamW: lr is a share of each layer's size at the start
  momentum: 0.9        # Nesterov momentum, and AdamW's first beta
  weight_decay: ???    # not on norms and biases
  schedule: cosine     # linear, constant, step, one_cycle or your own
  warmup: 0.025        # share of the training; one_cycle has its own
  milestones: [0.5, 0.75]  # shares of the training at which `step` multiplies the rate by gamma
  gamma: 0.1
  clip: null           # largest norm of the whole gradient
  accumulate: 1        # passes that a batch is split into, to save memory
  average: 0.0         # decay of a moving average of the weights, which is then the run's model; 0 is off

epochs: 200            # 0 evaluates without training
batch_size: 128        # over all processes together
label_smoothing: 0.1
loss: null             # your own, in place of the cross-entropy
loss_arguments: {}
seeds: [0]

device: auto           # CUDA, then MPS, then CPU
precision: auto        # float32, bfloat16 or float16; auto is mixed precision where the hardware has it
kernel: auto           # or force dense, compact or sparse
compile: false         # torch.compile
cuda_graphs: false     # torch.compile with CUDA graphs

baseline: true         # also train the stock model
reference: false       # also train the stock model under torch.nn.utils.prune, with the same masks
audit: true            # audit mask.conv before training
twin_steps: 2          # lock-step check before a masked run; 0 skips it
strict: false          # an inconclusive verdict fails too
output: runs

# Runs keep their own folders under `output`; Hydra needs one only for the launchers' files.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${maskconv.expanduser:${output}}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
  job:
    chdir: false
    name: maskconv
  help:
    app_name: maskconv train
