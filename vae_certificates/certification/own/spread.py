"""What the second output of a user's encoder is, and how it becomes a log standard deviation."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from vae_certificates.model import VAE, Pass

_TINY = 1e-30  # stands for a spread of exactly 0, whose logarithm would have no gradient


def as_log_sd(values: Tensor, spread: str) -> Tensor:
    """log sd from a "log-sd", "log-variance", "sd" or "variance". A negative one gives NaN."""
    if spread in ("sd", "variance"):
        values = torch.where(values < 0, math.nan, values.clamp(min=_TINY).log())
    return values / 2 if spread.endswith("variance") else values


class SpreadVAE(VAE):
    """A VAE whose encoder returns (mean, `spread`). Its weights keep the user's names."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, spread: str) -> None:
        super().__init__(encoder, decoder)
        self.spread = spread

    def forward(self, x: Tensor, noise: Tensor) -> Pass:
        mean, second = self.encoder(x.clone())  # an encoder may work in place
        log_sd = as_log_sd(second, self.spread)
        z = mean + log_sd.exp() * noise
        return Pass(self.decoder(z.clone()), mean, log_sd, z)


def join(encoder: nn.Module, decoder: nn.Module, spread: str) -> VAE:
    """The VAE that these modules make."""
    return VAE(encoder, decoder) if spread == "log-sd" else SpreadVAE(encoder, decoder, spread)
