# Fine-tunes a pretrained timm encoder inside a UNet of segmentation_models.pytorch. In this folder:
#   pip install segmentation-models-pytorch
#   tapeline sample data
#   tapeline train config.yaml
extends: data/config.yaml
plugins: [smp_model.py]

# The encoder is timm's model of this name, whose weights come from the Hugging Face hub.
model: {type: smp, architecture: unet, encoder: tu-resnet18.a1_in1k}
data: {normalize: imagenet, patch: [64, 64]}
optimizer: {lr: 0.001}
train: {steps: 60, batch_size: 4}
