"""What an engine is: one way to compute the training step, which says itself what it can train.

All engines draw the same numbers and find the same gradient. The general one is slow, and the
quick ones are written for one network or likelihood. The trainer knows no engine by name: it asks
each for its `obstacle` and its `drawback`, and tells the user what they answered.

Shapes: G models.
"""

from typing import ClassVar

import torch
from torch import Tensor

from vae_certificates.model import VAE
from vae_certificates.training.feed import Feed
from vae_certificates.training.recipe import Recipe
from vae_certificates.training.state import State

MEASURES = ("objective", "loss", "rate", "kl", "s_encoder", "s_decoder")


class Engine:
    """Takes the steps of a stack of networks like `vae`, and fills `measures` (G, MEASURES)."""

    name: ClassVar[str]  # the value of the setting `engine`
    batched: ClassVar[bool] = False  # whether it trains many models at once
    weighs_samples: ClassVar[bool] = False  # whether it has the importance-weighted objective
    precision = "float32"

    def __init__(self, vae: VAE, state: State, feed: Feed) -> None:
        self.state, self.feed, self.recipe = state, feed, state.recipe
        self.likelihood = self.recipe.make_likelihood()
        self.scale = self.likelihood.loss_range(feed.pixels)
        self.measures = state.position.new_zeros(len(state.position), len(MEASURES))
        self.capturable = self.batched  # whether its step may be replayed as a CUDA graph

    @staticmethod
    def obstacle(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        """Why it cannot do this training, if so, in words that follow "the ... engine"."""
        raise NotImplementedError

    @staticmethod
    def drawback(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        """Why the next engine would be quicker, if so, in such words."""
        return None

    def differentiate(self, measure: bool) -> None:
        """Fill the state's gradients for the feed's batch, and the measures if asked to."""
        raise NotImplementedError

    def step(self, measure: bool) -> None:
        self.differentiate(measure)
        self.state.update()

    def buffers(self) -> dict[str, Tensor]:
        """The network's buffers, such as batch statistics. The built-in networks have none."""
        return {}
