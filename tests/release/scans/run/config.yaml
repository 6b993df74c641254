seed: 0
device: cpu
deterministic: true
portable_bits: false
plugins: []
precision:
  dtype: float32
  policy: {}
  grad_scaler:
    enabled: false
    init_scale: 65536
    growth_factor: 2
    backoff_factor: 0.5
    growth_interval: 2000
    min_scale: 6.103515625e-05
fusion:
  enabled: true
  emulate_precision_casts: true
model:
  type: unet
  dims: 3
  in_channels: 1
  out_channels: 2
  init_from: null
  channels: [2, 3]
  strides: auto
  kernels: auto
  norm: instance
  upsample: linear
  align_corners: false
  block: plain
  downsample: max_pool
  attention_gates: false
  deep_supervision: false
  dropout: 0
  add_input: false
  activation: relu
data:
  task: segmentation
  train:
    images: "/tmp/fixture/scans/images"
    targets: "/tmp/fixture/scans/masks"
    scored: null
  val: 0.25
  group_by: null
  spacing: auto
  axes: auto
  slices: false
  nodata: auto
  patch: [4, 4, 4]
  shuffle: true
  normalize: dataset
  normalize_targets: auto
  classes: [0, 1]
  ignore: null
  mask_channel: null
  threshold: null
  foreground_share: 0
  cache_mib: 2048
  augment:
    flip: false
    flip_width: false
    rotate90: false
    rotate: 0
    scale: 0
    elastic: 0
    warp_share: 1
    brightness: 0
    contrast: 0
    gamma: 0
    noise: 0
    custom: []
loss:
  cross_entropy: 1
  dice: 1
optimizer:
  type: adamw
  lr: 0.03
  groups: []
schedule:
  type: constant
  warmup_steps: 0
  power: 0.9
  min_lr: 0
train:
  steps: 24
  epochs: null
  batch_size: 2
  micro_batch_size: 2
  clip_grad_norm: null
  ema_decay: null
  validate_every: 100
  checkpoint_every: 100
  patience: null
scores:
  tolerance: auto
  data_range: auto
  custom: []
