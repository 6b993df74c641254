seed: 0
device: cpu
deterministic: true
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
  out_channels: 1
  init_from: null
  channels: [2, 3]
  norm: instance
  upsample: linear
  align_corners: false
  block: plain
  downsample: max_pool
  attention_gates: false
  deep_supervision: false
  dropout: 0
  activation: relu
data:
  task: regression
  train:
    images: "/tmp/fixture/volumes/images"
    targets: "/tmp/fixture/volumes/targets"
  val: 0.25
  patch: [4, 6, 8]
  shuffle: true
  normalize: percentile
  normalize_targets: auto
  classes: auto
  ignore: null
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
loss:
  l1: 1
optimizer:
  type: sgd
  lr: 0.05
  momentum: 0.9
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
  validate_every: 10
  checkpoint_every: 100
  patience: null
