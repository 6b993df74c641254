"""Small PyTorch networks for the tests."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SmallUNet(nn.Module):
    """Has the stride 4, a tied weight, batch norm and dropout."""

    def __init__(self, in_channels: int = 1, out_channels: int = 2, dropout: float = 0) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(in_channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.gate = nn.Conv2d(8, 8, 1)
        self.mix = nn.Conv2d(8, 8, 1)
        self.mix.weight = self.gate.weight
        self.drop = nn.Dropout2d(dropout)
        self.head = nn.Conv2d(16, out_channels, 1)
        nn.init.kaiming_normal_(self.head.weight)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.stem(x)
        low = self.down(skip)
        low = self.mix(low) * torch.sigmoid(self.gate(F.adaptive_avg_pool2d(low, 1)))
        result: Tensor = self.head(torch.cat([skip, F.interpolate(self.drop(low), scale_factor=4, mode="bilinear")], 1))
        return result


class Reversed(torch.autograd.Function):
    """Gives its input, and the opposite of the gradient that its ops would have."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: float, other: Tensor) -> tuple[Tensor, Tensor]:
        ctx.gain = gain
        ctx.save_for_backward(other)
        return x.view_as(x), x * other

    @staticmethod
    def backward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None, None]:
        return -ctx.gain * first - second * ctx.saved_tensors[0], None, None


reversed_gradient = Reversed.apply
