seed: 0
device: cpu
deterministic: true
plugins: []
precision:
  dtype: float16
  policy: {}
  grad_scaler:
    enabled: true
    init_scale: 256
    growth_factor: 2
    backoff_factor: 0.5
    growth_interval: 4
    min_scale: 6.103515625e-05
fusion:
  enabled: true
  emulate_precision_casts: true
model:
  type: unet
  dims: 2
  in_channels: 3
  out_channels: 3
  init_from: null
  channels: [3, 4]
  norm: batch
  upsample: linear
  align_corners: false
  block: plain
  downsample: max_pool
  attention_gates: false
  deep_supervision: false
  dropout: 0
  activation: relu
data:
  task: segmentation
  train:
    images: "/tmp/fixture/pictures/images"
    targets: "/tmp/fixture/pictures/masks"
  val: 0.25
  patch: [12, 12]
  shuffle: true
  normalize: zscore
  normalize_targets: auto
  classes: [0, 100, 200]
  ignore: null
  threshold: null
  foreground_share: 0
  cache_mib: 2048
  augment:
    flip: true
    flip_width: false
    rotate90: false
    rotate: 0
    scale: 0
    elastic: 0
    warp_share: 1
    brightness: 0
    contrast: 0
    gamma: 0
    noise: 0.05
loss:
  cross_entropy: 1
  dice: 1
optimizer:
  type: adamw
  lr: 0.03
schedule:
  type: cosine
  warmup_steps: 0
  power: 0.9
  min_lr: 0
train:
  steps: 24
  epochs: null
  batch_size: 2
  micro_batch_size: 2
  clip_grad_norm: null
  ema_decay: 0.5
  validate_every: 10
  checkpoint_every: 100
  patience: null
