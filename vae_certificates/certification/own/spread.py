"""What a user's encoder takes and its two halves return, put into the terms of any other VAE."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vae_certificates.model import VAE

_TINY = 1e-30  # stands for a spread of exactly 0, whose logarithm would have no gradient
_SURE = 100.0  # the logit of a probability of exactly 1, as in PyTorch's own cross-entropy
_EDGE = 1e-7  # training keeps probabilities so far from 0 and 1, where a logit has no gradient


def log_sd_from(second: Tensor, spread: str) -> Tensor:
    """From any of the spreads. A negative "sd" or "variance" gives NaN."""
    if spread in ("sd", "variance"):
        second = torch.where(second < 0, math.nan, second.clamp(min=_TINY).log())
    return second / 2 if spread.endswith("variance") else second


class SpreadVAE(VAE):
    """A VAE whose encoder takes pixels in `pixel_range` and returns (mean, `spread`), and whose
    decoder returns `outputs`. Its weights keep the user's names."""

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        spread: str,
        outputs: str = "logits",
        pixel_range: Sequence[float] = (0, 1),
    ) -> None:
        super().__init__(encoder, decoder)
        self.spread, self.outputs = spread, outputs
        self.low, self.width = pixel_range[0], pixel_range[1] - pixel_range[0]

    def _input(self, x: Tensor) -> Tensor:
        return self.low + self.width * x

    def _log_sd(self, second: Tensor) -> Tensor:
        return log_sd_from(second, self.spread)

    def probabilities(self, z: Tensor) -> Tensor:
        """Of a decoder that returns those, or else its values, clipped and on the scale [0, 1]."""
        found = super().decode(z)
        return ((found - self.low) / self.width).clamp(0, 1) if self.outputs == "values" else found

    def decode(self, z: Tensor) -> Tensor:
        """Logits. A probability outside [0, 1] gives NaN."""
        if self.outputs == "logits":
            return super().decode(z)
        found = self.probabilities(z)
        return found.logit(_EDGE) if found.requires_grad else found.logit().clamp_(-_SURE, _SURE)
