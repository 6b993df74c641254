# In this folder:
#   cmake -B build && cmake --build build
#   tapeline sample data
#   tapeline train config.yaml --out run
#   build/sample build/libdiffusion.so run samples.png
plugins: [build/libdiffusion.so]

model: {type: timestep_unet, channels: [16, 32, 64]}
data:
  task: diffusion
  timesteps: 200
  train: {images: data/train/images}
  val: {images: data/val/images}
  patch: [48, 48]
  normalize: dataset
  augment: {flip: true, rotate90: true}
optimizer: {type: adamw, lr: 0.003}
schedule: {type: cosine, warmup_steps: 5}
train: {steps: 2000, batch_size: 8, ema_decay: 0.99}
