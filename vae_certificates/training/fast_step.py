"""The step of `autograd_step.py` for a stack of built-in perceptrons, differentiated by hand.

Everything as large as the weights is done in place, on flat buffers, in few passes. The small
formulas at the top, a bound or the marginal KL, are still those of `objectives.py`, and autograd
differentiates them. On a GPU the step reads nothing back, so it can be captured as a graph.

Shapes: G models, N weights, B images, D pixels, L latents. Pairs are (encoder, decoder).
"""

from __future__ import annotations

import torch
from torch import Tensor

from vae_certificates.model import logit_limit, loss_range, rate
from vae_certificates.objectives import bound_objective, marginal_rate, weight_kl
from vae_certificates.training.autograd_step import MEASURES
from vae_certificates.training.feed import DROPOUT, LATENTS, WEIGHTS, Feed
from vae_certificates.training.perceptron import (
    BatchedPerceptron,
    Dropout,
    Sizes,
    sparse_if_quicker,
)
from vae_certificates.training.state import State

SATURATED = 30.0  # beyond this logit the sigmoid is flat to 1e-13, and would later be denormal


class FastStep:
    """Fills the gradients of a stack, and its `measures` (G, len(MEASURES)).

    The matrix products are in `dtype`. Weights, losses and the optimiser stay in float32.
    """

    def __init__(self, sizes: Sizes, state: State, feed: Feed, dtype: torch.dtype) -> None:
        self.sizes, self.state, self.feed, self.recipe = sizes, state, feed, state.recipe
        self.dtype = dtype
        self.measures = state.position.new_zeros(len(state.position), len(MEASURES))
        # `drawn` is this step's weights; `weights` and `gradient` are in the products' precision.
        # Weights that last only one step share memory with their gradient, which spares the cache.
        self.drawn = state.gradients[0] if self.recipe.noisy else state.position
        self.weights = self.drawn.to(dtype)
        self.gradient = state.gradients[0] if dtype == torch.float32 else self.weights
        self.encoder, self.decoder = (
            BatchedPerceptron(widths, weights, gradient, feed.batch)
            for widths, weights, gradient in zip(
                sizes.widths, self._pair(self.weights), self._pair(self.gradient), strict=True
            )
        )
        self.dropping = any(recipe.dropout for recipe in feed.recipes)
        self.drop_rate = state.dropout[:, None, None]
        self.drop_gain = 1 / (1 - self.drop_rate)
        self.edge, self.error, self.scratch = state.position.new_empty(
            3, len(state.position), feed.batch, sizes.pixels
        )

    def __call__(self, measure: bool) -> None:
        state, feed, bound = self.state, self.feed, self.recipe.trains_bound
        x, noise = feed.x(), state.noise()
        draws = self._draw_weights(noise)
        encoder_dropout, decoder_dropout = self._dropouts()

        pixels = sparse_if_quicker(x.to(self.dtype), self.sizes.hidden)
        mean, log_sd = self.encoder.forward(pixels, encoder_dropout).float().chunk(2, dim=-1)
        spread = log_sd.exp() * feed.draw(LATENTS, feed.batch, self.sizes.latents)
        z = mean + spread
        logits = self.decoder.forward(z.to(self.dtype), decoder_dropout).float()

        if bound:
            losses = self._losses(logits, x)
            objective, distance, (d_losses, d_distance, d_rho) = self._bound(losses)
            self._errors(logits, x).mul_(d_losses[..., None])
        else:
            self._errors(logits, x).mul_(1 / feed.batch)

        d_z = self.decoder.backward(self.error.to(self.dtype), to_input=True).float()
        if bound:
            d_code = torch.cat([d_z, d_z * spread], dim=-1)
        else:
            d_code, marginal = self._code_gradient(d_z, z, mean, log_sd, spread)
        self.encoder.backward(d_code.to(self.dtype), to_input=False)
        if self.gradient is not state.gradients[0]:
            state.gradients[0].copy_(self.gradient)
        if bound:
            self._add_weight_terms(draws, noise, d_distance, d_rho)

        if measure:
            loss = (losses if bound else self._losses(logits, x)).mean(-1)
            rates = rate(mean, log_sd).mean(-1)
            if bound:
                kl = weight_kl(distance, state.rho, state.sigma, state.sizes).sum(-1)
            else:
                objective = loss + state.beta * (rates if marginal is None else marginal)
                kl = torch.zeros_like(loss)
            torch.stack([objective, loss, rates, kl, *noise.unbind(1)], dim=1, out=self.measures)

    def _pair(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split(self.state.layout.sizes, dim=1)

    def _draw_weights(self, noise: Tensor) -> tuple[Tensor, ...]:
        """Set the weights to their mean + noise * draws, and return the pair of draws."""
        state = self.state
        draws: tuple[Tensor, ...] = ()
        if self.recipe.noisy:
            draws = self._pair(self.feed.draw(WEIGHTS, state.layout.size))
            parts = zip(self._pair(state.position), draws, self._pair(self.drawn), strict=True)
            for part, (position, draw, drawn) in enumerate(parts):
                torch.addcmul(position, draw, noise[:, part, None], out=drawn)
            if state.centre is not None:
                self.drawn.add_(state.centre)
        if self.weights is not self.drawn:
            self.weights.copy_(self.drawn)
        return draws

    def _dropouts(self) -> list[Dropout | None]:
        if not self.dropping:
            return [None, None]
        uniforms = self.feed.draw(DROPOUT, 2, 2, self.feed.batch, self.sizes.hidden)
        return [Dropout(part, self.drop_rate, self.drop_gain) for part in uniforms.unbind(1)]

    def _losses(self, logits: Tensor, x: Tensor) -> Tensor:
        """The clamped losses (G, B): for each pixel (1 - x) * logit - log sigmoid(logit)."""
        limit = logit_limit(self.recipe.p_min)
        edge = torch.clamp(logits, -limit, limit, out=self.edge)
        log_p = torch.sigmoid(edge, out=self.scratch).log_()
        return edge.addcmul_(edge, x, value=-1).sub_(log_p).sum(-1)

    def _errors(self, logits: Tensor, x: Tensor) -> Tensor:
        """d(loss)/d(logits) = sigmoid(logits) - x, or zero where the clamp stops it."""
        rule = self.recipe.clamp_rule
        limit = SATURATED if rule == "none" else logit_limit(self.recipe.p_min)
        edge = torch.clamp(logits, -limit, limit, out=self.edge)
        error = torch.sigmoid(edge, out=self.error).sub_(x)
        if rule == "hard":
            error.mul_(edge.eq_(logits))
        elif rule == "leaky":
            error.mul_(edge.sub_(logits).mul_(error).le_(0))
        return error

    def _bound(self, losses: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The objective in nats, |mu - w0|^2, and the gradients in (losses, that, rho)."""
        state = self.state
        distance = torch.stack([_dot(part, part) for part in self._pair(state.position)], dim=1)
        inputs = [tensor.detach().requires_grad_() for tensor in (losses, distance, state.rho)]
        scale = loss_range(self.sizes.pixels, self.recipe.p_min)
        with torch.enable_grad():
            kl = weight_kl(state.attenuation * inputs[1], inputs[2], state.sigma, state.sizes)
            objective = scale * bound_objective(
                self.recipe.objective, inputs[0] / scale, kl, state.n, state.delta
            )
            return objective.detach(), distance, torch.autograd.grad(objective.sum(), inputs)

    def _code_gradient(
        self, d_z: Tensor, z: Tensor, mean: Tensor, log_sd: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """A prior objective's gradient in (mean, log_sd), and the marginal KL if it has one."""
        weight = self.state.beta[:, None, None] / self.feed.batch
        marginal = None
        if self.recipe.objective == "marginal-kl":
            inputs = [tensor.detach().requires_grad_() for tensor in (z, mean, log_sd)]
            with torch.enable_grad():
                rates = marginal_rate(inputs[0], inputs[1], inputs[2], self.feed.count)
                through_z, d_mean, d_log_sd = torch.autograd.grad(rates.sum(), inputs)
            d_z, marginal = d_z + weight * through_z, rates.detach().mean(-1)
        else:
            d_mean, d_log_sd = mean, (2 * log_sd).exp() - 1
        parts = [d_z.addcmul(weight, d_mean), (d_z * spread).addcmul_(weight, d_log_sd)]
        return torch.cat(parts, dim=-1), marginal

    def _add_weight_terms(
        self, draws: tuple[Tensor, ...], noise: Tensor, d_distance: Tensor, d_rho: Tensor
    ) -> None:
        """Add the KL's pull to the weights' gradient, and set rho's, which also moves the noise."""
        state = self.state
        gradients = self._pair(state.gradients[0])
        along = torch.stack([_dot(*pair) for pair in zip(gradients, draws, strict=True)], dim=1)
        torch.addcmul(d_rho, noise, along, out=state.gradients[1])
        pull = 2 * d_distance
        for part, position in enumerate(self._pair(state.position)):
            gradients[part].addcmul_(position, pull[:, part, None])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """The dot product of each pair of rows. A lone pair needs no temporary."""
    return torch.dot(left[0], right[0])[None] if len(left) == 1 else (left * right).sum(1)
