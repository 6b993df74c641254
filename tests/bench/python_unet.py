"""The built-in UNet and its loss, written in Python as a user would. They train to the built-in ones' very bits."""

from collections.abc import Sequence
from itertools import pairwise

import tapeline as tl


class Block(tl.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        self.conv1, self.norm1 = tl.Conv2d(inputs, outputs, 3, padding=1, bias=False), tl.BatchNorm2d(outputs)
        self.conv2, self.norm2 = tl.Conv2d(outputs, outputs, 3, padding=1, bias=False), tl.BatchNorm2d(outputs)

    def forward(self, x: tl.Tensor) -> tl.Tensor:
        return tl.relu(self.norm2(self.conv2(tl.relu(self.norm1(self.conv1(x))))))


class UNet(tl.Model):
    def __init__(self, in_channels: int, out_channels: int, channels: Sequence[int] = (16, 32, 64, 128)) -> None:
        self.encoder = tl.ModuleList(Block(*pair) for pair in pairwise([in_channels, *channels]))
        self.decoder = tl.ModuleList(Block(fine + coarse, fine) for fine, coarse in pairwise(channels))
        self.head = tl.Conv2d(channels[0], out_channels, 1)

    def total_stride(self) -> int:
        return 1 << len(self.decoder)

    def forward(self, x: tl.Tensor) -> tl.Tensor:
        skips: list[tl.Tensor] = []
        for block in self.encoder:
            skips.append(block(tl.max_pool(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in reversed(self.decoder):
            skip = skips.pop()
            x = block(tl.cat([skip, tl.upsample(x, skip.shape[2:], mode="linear")], 1))
        return self.head.forward(x)


def dice(prediction: tl.Tensor, target: tl.Tensor, scored: None) -> tl.Tensor:
    counts = (target != tl.IGNORE_INDEX).unsqueeze(1)
    truth = tl.one_hot(target, prediction.shape[1]).movedim(-1, 1)
    predicted, pixels = prediction.softmax(1) * counts, (0, 2, 3)
    return 1 - ((2 * (predicted * truth).sum(pixels) + 1) / ((predicted + truth).sum(pixels) + 1))[1:].mean()
