"""Lets a config name any network of segmentation_models.pytorch."""

import segmentation_models_pytorch as smp
from torch import nn

import tapeline as tl


def make(
    in_channels: int,
    out_channels: int,
    architecture: str,
    encoder: str,
) -> nn.Module:
    # The name of a timm encoder says which weights it has.
    weights = True if encoder.startswith("tu-") else "imagenet"
    model: nn.Module = smp.create_model(architecture, encoder, weights, in_channels, out_channels)
    return model


tl.register_model("smp", make)
