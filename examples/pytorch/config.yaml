# Fine-tunes a pretrained timm encoder inside a UNet of segmentation_models.pytorch. In this folder:
#   pip install segmentation-models-pytorch
#   tapeline sample data
#   tapeline train config.yaml
plugins: [smp_model.py]

# "tu-" names a model of timm's, whose weights come from the Hugging Face hub.
model: {type: smp, architecture: unet, encoder: tu-resnet18.a1_in1k}

data:
  train: {images: data/train/images, targets: data/train/masks}
  val: {images: data/val/images, targets: data/val/masks}
  normalize: imagenet
  patch: [64, 64]

optimizer:
  lr: 0.002
  groups: [{match: "encoder.*", lr_scale: 0.1}]
train: {steps: 80, batch_size: 4}
