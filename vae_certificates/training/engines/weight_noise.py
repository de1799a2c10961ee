"""The fast step's noise on the weights: its scale, its price in KL, and its gradient.

A drawn weight is mu + s * draw. With g the loss's gradient in it and c the objective's slope in
the noise's KL, the gradient in log s is g s draw + c (s^2/sigma^2 - 1), summed over the weights
that share that s. A step calls `scaled` first and `differentiate` last.

Shapes: G models, N weights. Pairs are (encoder, decoder).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vae_certificates.training.state import State


class SharedNoise:
    """One s for each of the pair."""

    def __init__(self, state: State) -> None:
        self.state, self.log_sigma = state, state.sigma.log()
        self.draws, self.scales = state.position, state.noise()

    def scaled(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The step's noise, as numbers (G, N) and the factors (G, 2) that they still need."""
        self.draws, self.scales = draws, self.state.noise()
        return draws, self.scales

    def levels(self) -> Tensor:
        """s, (G, 2)."""
        return self.scales

    def price(self) -> Tensor:
        """The noise's part of the KL, (G, 2)."""
        return self.state.noise_price(self.state.rho)

    def differentiate(self, slope: Tensor) -> None:
        """Set the noise's gradient from c = `slope`, while the weights' gradient is still g."""
        state = self.state
        along = dots(*(x.split(state.layout.sizes, 1) for x in (state.gradients[0], self.draws)))
        d_rho = slope * state.sizes * torch.expm1(2 * (state.rho - self.log_sigma))
        torch.addcmul(d_rho, self.scales, along, out=state.gradients[1])


class NoiseOfEachWeight:
    """The same for an s for each weight. The scaled draws share memory with their gradient."""

    def __init__(self, state: State) -> None:
        self.state, self.stretch, self.draws = state, state.learnt[1], state.gradients[1]
        self.excess = torch.empty_like(self.stretch)  # s^2/sigma^2 - 1
        self.total_excess = torch.zeros_like(state.sigma)
        self.minus_one = self.stretch.new_full((), -1)

    def scaled(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        ratio = torch.exp(self.stretch, out=self.excess)
        torch.mul(ratio, draws, out=self.draws)
        torch.addcmul(self.minus_one, ratio, ratio, out=self.excess)
        self.total_excess = self.state.sums(self.excess)
        return self.draws, self.state.sigma

    def levels(self) -> Tensor:
        return root_mean_square(self.state, self.total_excess)

    def price(self) -> Tensor:
        return self.total_excess / 2 - self.state.sums(self.stretch)

    def differentiate(self, slope: Tensor) -> None:
        state, sizes = self.state, self.state.layout.sizes
        gradients = self.draws.mul_(state.gradients[0]).split(sizes, 1)
        parts = zip(
            gradients,
            self.excess.split(sizes, 1),
            state.sigma.T,
            slope.expand(-1, 2).T,
            strict=True,
        )
        for gradient, excess, sigma, c in parts:
            gradient.mul_(sigma[:, None]).addcmul_(excess, c[:, None])


def root_mean_square(state: State, total_excess: Tensor) -> Tensor:
    """Of the s of each weight, (G, 2), from the sums of s^2/sigma^2 - 1."""
    return state.sigma * (1 + total_excess / state.sizes).clamp(min=0).sqrt()


def dots(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    """Row by row, the dot products of two pairs, (G, 2). A lone model needs no temporary."""
    products = [
        torch.dot(a[0], b[0])[None] if len(a) == 1 else (a * b).sum(1)
        for a, b in zip(left, right, strict=True)
    ]
    return torch.stack(products, dim=1)
