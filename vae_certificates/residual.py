"""The residual network: a convolutional VAE deep enough to be trained for its likelihood.

Nearly all of its work is done on a grid a quarter as high and wide as the image. The decoder
enlarges by moving channels into space, so that every convolution has many channels and few places.
That is the quick kind, and importance sampling decodes each image hundreds of times.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FINE, WIDE = 32, 64  # channels at a half and at a quarter of the image's size
BLOCKS = 2
LARGEST_LOG_SD = 6.0  # in size

Shape = tuple[int, int, int]  # channels, height, width


class Residual(nn.Sequential):
    """x + two 3 x 3 convolutions of x."""

    def __init__(self, activation: type[nn.Module]) -> None:
        super().__init__()
        for _ in range(2):
            self.append(activation())
            self.append(nn.Conv2d(WIDE, WIDE, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)  # as convolutions read it fastest
        return x + super().forward(x)


class ResidualEncoder(nn.Module):
    """Its log_sd is softly limited, so that one wild image cannot overflow the rate."""

    def __init__(
        self, shape: Shape, hidden: int, latents: int, activation: type[nn.Module]
    ) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.Sequential(
            nn.Conv2d(shape[0], FINE, 4, stride=2, padding=1),
            activation(),
            nn.Conv2d(FINE, WIDE, 4, stride=2, padding=1),
            *(Residual(activation) for _ in range(BLOCKS)),
            activation(),
            nn.Flatten(),
            nn.Linear(math.prod(_coarse(shape)), hidden),
            activation(),
            nn.Dropout(0.0),
            nn.Linear(hidden, 2 * latents),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _, height, width = self.shape
        pictures = F.pad(x.reshape(-1, *self.shape), (0, -width % 4, 0, -height % 4))
        mean, free = self.layers(pictures).chunk(2, dim=-1)
        return mean, LARGEST_LOG_SD * (free / LARGEST_LOG_SD).tanh()


class ResidualDecoder(nn.Module):
    """From latents to outputs of this `shape`, flattened."""

    def __init__(
        self, latents: int, hidden: int, shape: Shape, activation: type[nn.Module]
    ) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.Sequential(
            nn.Linear(latents, hidden),
            activation(),
            nn.Dropout(0.0),
            nn.Linear(hidden, math.prod(_coarse(shape))),
            nn.Unflatten(1, _coarse(shape)),
            *(Residual(activation) for _ in range(BLOCKS)),
            activation(),
            nn.Conv2d(WIDE, 4 * FINE, 3, padding=1),
            nn.PixelShuffle(2),
            activation(),
            nn.Conv2d(FINE, 4 * shape[0], 3, padding=1),
            nn.PixelShuffle(2),
        )

    def forward(self, z: Tensor) -> Tensor:
        _, height, width = self.shape
        return self.layers(z)[:, :, :height, :width].flatten(1)


def _coarse(shape: Shape) -> Shape:
    return WIDE, math.ceil(shape[1] / 4), math.ceil(shape[2] / 4)
