"""Training of priors and posteriors. PyTorch is imported only when training is asked for."""

from typing import TYPE_CHECKING, Any

from vae_certificates.training.recipe import BOUND_OBJECTIVES, PRIOR_OBJECTIVES, Recipe, stack_key
from vae_certificates.training.results import Diverged, Job, Trained

if TYPE_CHECKING:
    from vae_certificates.training.loop import train, train_stack

__all__ = [
    "BOUND_OBJECTIVES",
    "PRIOR_OBJECTIVES",
    "Diverged",
    "Job",
    "Recipe",
    "Trained",
    "stack_key",
    "train",
    "train_stack",
]


def __getattr__(name: str) -> Any:
    if name in ("train", "train_stack"):
        from vae_certificates.training import loop

        return getattr(loop, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
