"""What goes into a training, and the two things that can come out."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from vae_certificates.model import VAE
    from vae_certificates.training.recipe import Recipe


@dataclass(frozen=True)
class Job:
    """A network, how to train it, and the folder for its checkpoints if it is to have any."""

    vae: VAE
    recipe: Recipe
    checkpoint: str | os.PathLike[str] | None = None


@dataclass(frozen=True)
class Trained:
    """A finished training."""

    weights: dict[str, Tensor]  # a state dict on the CPU; for a posterior, its mean
    noise: tuple[float, float]  # the weights' standard deviation in (encoder, decoder)
    steps: int
    curves: dict[str, np.ndarray]
    method: str  # engine, precision and device, in words
    notices: tuple[str, ...]
    seconds: float  # summed over resumptions; the models of a stack share theirs equally
    # With per-weight noise, each parameter's s. `noise` then holds their root mean squares.
    noise_of_each: dict[str, Tensor] | None = None
    engine_reason: str = ""  # why that engine, in words


class Diverged(RuntimeError):
    """A training whose numbers stopped being finite. It yields no weights."""

    def __init__(self, step: int, cause: str, checkpoint_step: int | None) -> None:
        super().__init__(step, cause, checkpoint_step)
        self.step = step
        self.cause = cause
        self.checkpoint_step = checkpoint_step

    def __str__(self) -> str:
        kept = (
            ""
            if self.checkpoint_step is None
            else f" The last good checkpoint, of step {self.checkpoint_step}, is kept."
        )
        return (
            f"Training diverged by step {self.step}: {self.cause}.{kept} "
            "A smaller learning rate or less weight noise may help."
        )
