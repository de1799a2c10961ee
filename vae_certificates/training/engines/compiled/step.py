"""The step of `fast.py` and Adam's update, for one model, around the kernels.

What is left between the kernels is small, so it is in NumPy, whose calls cost less than PyTorch's.

Shapes: B images, L latents. Pairs are (encoder, decoder).
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vae_certificates.devices import has_bfloat16, has_matrix_units, has_wide_vectors
from vae_certificates.likelihoods import Bernoulli
from vae_certificates.model import VAE, rate
from vae_certificates.training.engines.compiled import layer
from vae_certificates.training.engines.compiled.bfloat16.network import NarrowPerceptron
from vae_certificates.training.engines.compiled.dense.network import DensePerceptron
from vae_certificates.training.engines.compiled.marginal import marginal_slopes
from vae_certificates.training.engines.compiled.network import CompiledPerceptron, SparsePerceptron
from vae_certificates.training.engines.compiled.pixels import pixel_kernel
from vae_certificates.training.engines.engine import Engine
from vae_certificates.training.engines.fast import (
    bound_slopes,
    measure_step,
    perceptron_obstacle,
    precision_for,
)
from vae_certificates.training.engines.perceptron import SPARSE_DENSITY, sizes_of
from vae_certificates.training.engines.weight_noise import root_mean_square
from vae_certificates.training.feed import DROPOUT, LATENTS, WEIGHTS, Feed
from vae_certificates.training.recipe import Recipe
from vae_certificates.training.state import ADAM_DECAYS, ADAM_EPSILON, State

WIDEST = 2048  # the code of a compiled layer grows with its width
COMPILED_WORK = 4e8  # steps times weights of the encoder: about 1,000 steps at the paper's sizes
COMPILED_THREADS = 2  # with two, the fast engine has nearly caught up
COMPILED_BATCH = 256  # a cautious limit: the kernels are tuned, and timed, at 100


def _precision(recipe: Recipe, device: torch.device) -> str:
    """A CPU with AMX gets bfloat16 only on request, since these kernels are untimed there."""
    unasked = recipe.precision == "auto" and has_matrix_units()
    return "float32" if unasked else precision_for(recipe, device)


def _skips_units(activation: str, recipe: Recipe) -> bool:
    """Whether a float32 step gets the sparse kernels."""
    return activation == "relu" and not recipe.per_weight and has_wide_vectors()


class CompiledEngine(Engine):
    """Its kernels take Adam's step too, so it never stores a gradient."""

    name = "compiled"

    def __init__(self, vae: VAE, state: State, feed: Feed) -> None:
        super().__init__(vae, state, feed)
        self.sizes = sizes = sizes_of(vae)
        recipe = self.recipe
        self.losses = state.position.new_zeros(1, feed.batch)
        self.scalars = np.zeros((2, len(layer.SCALARS)), np.float32)
        self.scalars[:, layer.DROP_RATE] = recipe.dropout
        self.scalars[:, layer.DROP_GAIN] = 1 / (1 - recipe.dropout)
        self.distance, self.excess, self.price = (
            torch.from_numpy(self.scalars[None, :, place])
            for place in (layer.DISTANCE, layer.EXCESS, layer.NOISE_PRICE)
        )
        self.precision = _precision(recipe, feed.device)
        self.encoder = self._perceptron(0, feed.ink() < SPARSE_DENSITY)
        self.decoder = self._perceptron(1, False)
        limit = Bernoulli(recipe.p_min).limit
        scored = self.decoder.values[-1], self.encoder.values[0], self.decoder.errors[-1]
        self.score = partial(
            pixel_kernel(feed.batch, sizes.pixels, recipe.clamp_rule, limit),
            *(array.ctypes.data for array in (*scored, self.losses.numpy())),
        )
        self.counts = [count.numpy() for count in state.counts]
        self.step_size, self.beta = state.step_size.numpy(), state.beta.numpy()
        self.scalars[:, layer.NOISE] = (state.sigma if recipe.per_weight else state.noise()).numpy()
        self.stiffness = state.stiffness.numpy()[0]

    def _perceptron(self, part: int, sparse: bool) -> CompiledPerceptron:
        activation = self.sizes.activation
        shared = self.sizes.widths[part], self.state, part, self.scalars[part]
        if self.precision == "bfloat16":
            return NarrowPerceptron(*shared, activation)
        if _skips_units(activation, self.recipe):
            return SparsePerceptron(*shared, sparse)
        return DensePerceptron(*shared, activation, sparse)

    @staticmethod
    def obstacle(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        if recipe.likelihood != Bernoulli.name:
            return "has a kernel for the Bernoulli likelihood alone"
        if other_network := perceptron_obstacle(vae):
            return other_network
        sizes = sizes_of(vae)
        if device.type != "cpu":
            return "runs on the CPU"
        if _precision(recipe, device) == "bfloat16" and not has_bfloat16(device):
            return "runs in float32 on a CPU without bfloat16"
        if max(*sizes.widths[0], recipe.batch_size) > WIDEST:
            return f"takes batches and layers of at most {WIDEST:,}"
        return None

    @staticmethod
    def drawback(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        sizes = sizes_of(vae)
        if precision_for(recipe, device) == "bfloat16" and has_matrix_units():
            return "would not use this CPU's AMX"
        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            return "is tuned for AVX2 and AVX-512, which this CPU lacks"
        if recipe.batch_size > COMPILED_BATCH or torch.get_num_threads() > COMPILED_THREADS:
            return f"gains only up to {COMPILED_THREADS} threads and batches of {COMPILED_BATCH}"
        dense = _precision(recipe, device) == "float32" and not _skips_units(
            sizes.activation, recipe
        )
        if dense and torch.get_num_threads() > 1:
            return "gains only on one thread with its dense float32 kernels"
        if recipe.steps * sizes.hidden * (sizes.pixels + sizes.hidden) < COMPILED_WORK:
            return "would not repay its seconds of compiling in so short a training"
        return None

    @np.errstate(all="ignore")  # a divergence is found, and reported, after the block
    def step(self, measure: bool) -> None:
        state, feed, recipe, latents = self.state, self.feed, self.recipe, self.sizes.latents
        self._set_scalars()
        units = 2 * feed.batch * self.sizes.hidden  # in each of the pair
        draws = feed.address(WEIGHTS, state.layout.size) if recipe.noisy else 0
        drops = feed.address(DROPOUT, 2 * units) if recipe.dropout else 0

        x, z, error = self.encoder.values[0], self.decoder.values[0], self.decoder.errors[-1]
        feed.fill(x)
        code = self.encoder.forward(draws, drops)
        mean, log_sd = code[:, :latents], code[:, latents:]
        sd = np.exp(log_sd)
        spread = sd * feed.array(LATENTS, feed.batch, latents)
        np.add(mean, spread, out=z)
        self.decoder.forward(draws, drops + 4 * units)
        self.score()

        marginal = None
        if recipe.trains_bound:
            self._weigh_bound(error)
        else:
            error *= 1 / feed.batch
        d_z = self.decoder.backward(draws)
        d_mean, d_log_sd = (
            self.encoder.errors[-1][:, :latents],
            self.encoder.errors[-1][:, latents:],
        )
        weight = 0 if recipe.trains_bound else self.beta.item() / feed.batch
        if recipe.objective == "marginal-kl":
            value, through_z, *direct = marginal_slopes(z, mean, log_sd, feed.count)
            d_z, marginal = d_z + weight * through_z, self.losses.new_full((1,), value)
        else:
            direct = [mean, sd * sd - 1]
        d_mean[:], d_log_sd[:] = d_z + weight * direct[0], d_z * spread + weight * direct[1]
        self.encoder.backward(draws)

        if measure:
            rates = rate(torch.from_numpy(mean), torch.from_numpy(log_sd))[None]
            terms = self._terms() if recipe.trains_bound else None
            values = measure_step(state, self.losses, rates, terms, marginal, self.scale)
            torch.stack([*values, *self._levels().unbind(1)], dim=1, out=self.measures)
        if recipe.trains_bound and not recipe.per_weight:
            self._update_rho()

    def _terms(self) -> tuple[Tensor, Tensor]:
        """The KL's, as `State.kl` takes them."""
        state = self.state
        return self.distance, self.price if self.recipe.per_weight else state.noise_price(state.rho)

    def _levels(self) -> Tensor:
        state = self.state
        return root_mean_square(state, self.excess) if self.recipe.per_weight else state.noise()

    def _set_scalars(self) -> None:
        """Count the step, and fold Adam's bias corrections into its step size and epsilon."""
        state, scalars = self.state, self.scalars
        for count in self.counts:
            count[...] += 1
        first, second = (1 - decay ** self.counts[0].item() for decay in ADAM_DECAYS)
        scalars[:, layer.STEP] = self.step_size.item() * math.sqrt(second) / first
        scalars[:, layer.EPSILON] = ADAM_EPSILON * math.sqrt(second)
        if self.recipe.trains_bound and not self.recipe.per_weight:  # the others' stays as it is
            scalars[:, layer.NOISE] = state.noise().numpy()
        scalars[:, layer.SUMS.start :] = 0

    def _weigh_bound(self, error: np.ndarray) -> None:
        """Scale the error, and set the KL's pulls on the means and on the noise."""
        state, name = self.state, self.recipe.objective
        kl = state.attenuated_kl(*self._terms())
        d_losses, d_kl = bound_slopes(name, self.losses / self.scale, kl, state.n, state.delta)
        error *= d_losses.numpy().T
        slope = self.scale * d_kl.numpy()[0]
        self.scalars[:, layer.PULL] = slope * self.stiffness
        self.scalars[:, layer.NOISE_PULL] = slope * state.noise_attenuation.numpy()[0]

    def _update_rho(self) -> None:
        state, scalars, (keep_first, keep_second) = self.state, self.scalars, ADAM_DECAYS
        rho, first, second, sigma = (
            tensor.numpy()[0]
            for tensor in (state.rho, state.first_moments[1], state.second_moments[1], state.sigma)
        )
        pull = scalars[:, layer.NOISE_PULL]
        gradient = pull * state.sizes.numpy() * np.expm1(2 * (rho - np.log(sigma)))
        gradient += scalars[:, layer.NOISE] * scalars[:, layer.ALONG]
        first[:] = keep_first * first + (1 - keep_first) * gradient
        second[:] = keep_second * second + (1 - keep_second) * gradient * gradient
        rho -= scalars[:, layer.STEP] * first / (np.sqrt(second) + scalars[:, layer.EPSILON])
