"""The step of `autograd.py` for a stack of built-in perceptrons, differentiated by hand.

Everything as large as the weights is done in place, on flat buffers, in few passes. Only the
marginal KL is left to autograd. On a GPU the step reads nothing back, so it can be captured.

Shapes: G models, N weights, B images, D pixels, L latents. Pairs are (encoder, decoder).
"""

from typing import Any

import torch
from torch import Tensor

from vae_certificates.devices import gains_from_bfloat16
from vae_certificates.model import VAE, rate
from vae_certificates.training.engines.engine import Engine
from vae_certificates.training.engines.perceptron import (
    BatchedPerceptron,
    Dropout,
    aligned_like,
    blocks,
    perceptron_sizes,
    sizes_of,
    sparse_if_quicker,
)
from vae_certificates.training.engines.weight_noise import NoiseOfEachWeight, SharedNoise, dots
from vae_certificates.training.feed import DROPOUT, LATENTS, WEIGHTS, Feed
from vae_certificates.training.objectives import LARGEST_LOSS, bound_objective, marginal_rate
from vae_certificates.training.recipe import Recipe
from vae_certificates.training.state import State


def perceptron_obstacle(vae: VAE) -> str | None:
    if perceptron_sizes(vae):
        return None
    return "trains only the built-in 'mlp' network, unmodified, with ReLUs or tanh and logits"


def precision_for(recipe: Recipe, device: torch.device) -> str:
    """That of the matrix products. Weights, losses and the optimiser stay in float32."""
    if recipe.precision != "auto":
        return recipe.precision
    return "bfloat16" if gains_from_bfloat16(device) else "float32"


class FastEngine(Engine):
    name, batched = "fast", True
    likelihood: Any  # one with `slopes`

    def __init__(self, vae: VAE, state: State, feed: Feed) -> None:
        super().__init__(vae, state, feed)
        self.precision = precision_for(self.recipe, feed.device)
        self.sizes = sizes = sizes_of(vae)
        self.dtype = dtype = getattr(torch, self.precision)
        # `drawn` is this step's weights, and `narrow` their layers in a lower precision, if any.
        # Weights that last only one step share memory with their gradient, which spares the cache.
        self.drawn = state.gradients[0] if self.recipe.noisy else state.position
        self.layers, self.slopes = blocks(self.drawn, sizes), blocks(state.gradients[0], sizes)
        self.narrow = [aligned_like(layer, dtype) for layer in self.layers if dtype != layer.dtype]
        weights, gradients = self.narrow or self.layers, self.narrow or self.slopes
        self.encoder = BatchedPerceptron(weights[:3], gradients[:3], feed.batch, sizes.activation)
        self.decoder = BatchedPerceptron(weights[3:], gradients[3:], feed.batch, sizes.activation)
        self.noise = NoiseOfEachWeight(state) if self.recipe.per_weight else SharedNoise(state)
        self.dropping = any(recipe.dropout for recipe in feed.recipes)
        self.drop_rate = state.dropout[:, None, None]
        self.drop_gain = 1 / (1 - self.drop_rate)
        self.losses = state.position.new_zeros(len(state.position), feed.batch)
        self.pixel_buffers = state.position.new_empty(3, *self.losses.shape, sizes.pixels).unbind()
        self.positions, self.gradients = self._pair(state.position), self._pair(state.gradients[0])

    @staticmethod
    def obstacle(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        if "slopes" not in vars(type(recipe.make_likelihood())):  # inherited ones are another's
            return f"has no hand-written derivative of the likelihood {recipe.likelihood!r}"
        return perceptron_obstacle(vae)

    def differentiate(self, measure: bool) -> None:
        state, feed, bound = self.state, self.feed, self.recipe.trains_bound
        x = feed.x()
        self._draw_weights()
        encoder_dropout, decoder_dropout = self._dropouts()

        pixels = sparse_if_quicker(x.to(self.dtype), self.sizes.hidden)
        mean, log_sd = self.encoder.forward(pixels, encoder_dropout).float().chunk(2, dim=-1)
        spread = log_sd.exp() * feed.draw(LATENTS, feed.batch, self.sizes.latents)
        z = mean + spread
        logits = self.decoder.forward(z.to(self.dtype), decoder_dropout).float()

        losses, clamp = self.losses, self.recipe.clamp_rule
        wanted = losses if bound or measure else None
        error = self.likelihood.slopes(logits, x, clamp, self.pixel_buffers, wanted)
        terms = marginal = None
        if bound:
            terms = dots(self.positions, self.positions), self.noise.price()
            kl = state.attenuated_kl(*terms)
            slopes = state.by_objective(_joined_slopes, losses / self.scale, kl)
            d_losses, d_kl = slopes.split([feed.batch, 2], dim=1)
            error.mul_(d_losses[..., None])
        else:
            error.mul_(1 / feed.batch)

        d_z = self.decoder.backward(error.to(self.dtype), to_input=True).float()
        if bound:
            d_code = torch.cat([d_z, d_z * spread], dim=-1)
        else:
            d_code, marginal = self._code_gradient(d_z, z, mean, log_sd, spread)
        self.encoder.backward(d_code.to(self.dtype), to_input=False)
        for slope, narrow in zip(self.slopes, self.narrow, strict=False):
            slope.copy_(narrow)
        if bound:
            self._add_weight_terms(self.scale * d_kl)

        if measure:
            values = measure_step(state, losses, rate(mean, log_sd), terms, marginal, self.scale)
            torch.stack([*values, *self.noise.levels().unbind(1)], dim=1, out=self.measures)

    def _pair(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.split(self.state.layout.sizes, dim=1)

    def _draw_weights(self) -> None:
        """Set the weights to their mean + noise."""
        state = self.state
        if self.recipe.noisy:
            draws, scales = self.noise.scaled(self.feed.draw(WEIGHTS, state.layout.size))
            parts = zip(self.positions, self._pair(draws), self._pair(self.drawn), strict=True)
            for part, (position, draw, drawn) in enumerate(parts):
                torch.addcmul(position, draw, scales[:, part, None], out=drawn)
            if state.centre is not None:
                self.drawn.add_(state.centre)
        for narrow, layer in zip(self.narrow, self.layers, strict=False):
            narrow.copy_(layer)

    def _dropouts(self) -> list[Dropout | None]:
        if not self.dropping:
            return [None, None]
        uniforms = self.feed.draw(DROPOUT, 2, 2, self.feed.batch, self.sizes.hidden)
        return [Dropout(part, self.drop_rate, self.drop_gain) for part in uniforms.unbind(1)]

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

    def _add_weight_terms(self, d_kl: Tensor) -> None:
        """Set the noise's gradient, then add the pull attenuation (mu - w0)/sigma^2 to mu's."""
        self.noise.differentiate(d_kl * self.state.noise_attenuation)
        pull = d_kl * self.state.stiffness
        for part, gradient in enumerate(self.gradients):
            gradient.addcmul_(self.positions[part], pull[:, part, None])


def measure_step(
    state: State,
    losses: Tensor,
    rates: Tensor,
    terms: tuple[Tensor, Tensor] | None,
    marginal: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """The MEASURES but the noise, each (G,). A bound has its KL's `terms`, as `State.kl` takes."""
    loss, mean_rate = losses.mean(-1), rates.mean(-1)
    if terms is None:
        objective = loss + state.beta * (mean_rate if marginal is None else marginal)
        whole_kl = torch.zeros_like(loss)
    else:
        kl = state.attenuated_kl(*terms)
        objective = scale * state.by_objective(bound_objective, losses / scale, kl)
        whole_kl = state.kl(*terms).sum(-1)
    return [objective, loss, mean_rate, whole_kl]


def _joined_slopes(name: str, losses: Tensor, kl: Tensor, n: Tensor, delta: Tensor) -> Tensor:
    d_losses, d_kl = bound_slopes(name, losses, kl, n, delta)
    return torch.cat([d_losses.expand_as(losses), d_kl.expand_as(kl)], dim=1)


def bound_slopes(
    name: str, losses: Tensor, kl: Tensor, n: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor]:
    """The derivatives of `bound_objective` in `losses` (G, B) and `kl` (G, 2), to be broadcast."""
    batch, n, delta = losses.shape[-1], n[:, None], delta[:, None]
    total = kl if name == "two-roots" else kl.sum(-1, keepdim=True)
    if name == "product":
        log_kept = torch.log1p(-losses.clamp(max=LARGEST_LOSS))
        rest = (log_kept.mean(-1, keepdim=True) - (total - delta.log()) / n).exp()
        return (losses <= LARGEST_LOSS) * rest / (batch * log_kept.exp()), rest / n
    complexity = (total + (2 * n.sqrt() / delta).log()) / (2 * n)
    root = complexity.sqrt()
    if name != "quadratic":
        return torch.full_like(n, 1 / batch), 1 / (4 * n * root)
    outer = (losses.mean(-1, keepdim=True) + complexity).sqrt()
    both = root + outer
    return both / (batch * outer), both.square() / (2 * n * root * outer)
