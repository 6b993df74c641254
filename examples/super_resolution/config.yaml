# In this folder:
#   cmake -B build && cmake --build build
#   tapeline sample data
#   tapeline train config.yaml --out run
#   tapeline predict run data/val/images --out larger --plugin build/libsuper_resolution.so
plugins: [build/libsuper_resolution.so]

model: {type: enlarging_net, factor: 2, width: 32, blocks: 2}
data:
  task: super_resolution
  edge_weight: 0.1
  train: {images: data/train/images}
  val: {images: data/val/images}
  patch: [64, 64]
  normalize: dataset
  augment: {flip: true, rotate90: true}
optimizer: {type: adamw, lr: 0.002}
schedule: cosine
train: {steps: 500, batch_size: 8}
