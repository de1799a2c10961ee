"""What the second output of a user's encoder is, and how it becomes a log standard deviation."""

import math

import torch
from torch import Tensor, nn

from vae_certificates.model import VAE

_TINY = 1e-30  # stands for a spread of exactly 0, whose logarithm would have no gradient


class SpreadVAE(VAE):
    """A VAE whose encoder returns (mean, `spread`). Its weights keep the user's names."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, spread: str) -> None:
        super().__init__(encoder, decoder)
        self.spread = spread

    def _log_sd(self, second: Tensor) -> Tensor:
        """From a "log-variance", "sd" or "variance". A negative one gives NaN."""
        if self.spread in ("sd", "variance"):
            second = torch.where(second < 0, math.nan, second.clamp(min=_TINY).log())
        return second / 2 if self.spread.endswith("variance") else second
