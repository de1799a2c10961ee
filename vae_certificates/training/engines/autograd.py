"""The training step as its formulas read, for any encoder, decoder and likelihood.

This is the definition of a step. The other engines are tested against it.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.func import functional_call

from vae_certificates.model import BUILT_IN_LAYERS, VAE, for_each_draw, latent_size, rate
from vae_certificates.training.engines.engine import Engine
from vae_certificates.training.engines.perceptron import is_altered
from vae_certificates.training.feed import LATENTS, WEIGHTS, Feed
from vae_certificates.training.objectives import (
    bound_objective,
    importance_weighted,
    log_density_ratio,
    marginal_rate,
)
from vae_certificates.training.recipe import Recipe
from vae_certificates.training.state import State

DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class AutogradEngine(Engine):
    name, weighs_samples = "autograd", True

    def __init__(self, vae: VAE, state: State, feed: Feed) -> None:
        super().__init__(vae, state, feed)
        self.latents = latent_size(vae, feed.pixels, self.likelihood, feed.device)
        # A posterior trains the network that will be certified, which is in evaluation mode. So
        # batch statistics, for which the KL does not pay, never see the bound set.
        self.vae = copy.deepcopy(vae).to(feed.device).train(not self.recipe.trains_bound)
        if self.recipe.dropout:
            for layer in self.vae.modules():
                if isinstance(layer, DROPOUT_LAYERS):
                    layer.p = self.recipe.dropout
                    layer.train()
        free = {name: torch.full_like(p, p.requires_grad) for name, p in vae.named_parameters()}
        self.free = state.layout.flatten(free).to(feed.device)
        self.any_frozen = not all(parameter.requires_grad for parameter in vae.parameters())
        self.recurrent = any(isinstance(layer, nn.RNNBase) for layer in vae.modules())
        # Users' code may read values back, and dropout draws numbers: a graph allows neither.
        ours = _is_built_in(self.vae) and not self.likelihood.code
        self.capturable = ours and self.recipe.engine == "auto"
        self.narrows = self.recipe.precision == "bfloat16"  # only if asked: not every network gains
        self.precision = "bfloat16" if self.narrows else "float32"

    @staticmethod
    def obstacle(vae: VAE, recipe: Recipe, device: torch.device) -> str | None:
        if recipe.precision == "bfloat16" and not _is_built_in(vae):
            return "has no bfloat16 for your own layers"
        return None

    def buffers(self) -> dict[str, Tensor]:
        return dict(self.vae.named_buffers())

    def differentiate(self, measure: bool) -> None:
        learnt = [tensor[0].detach().requires_grad_() for tensor in self.state.learnt]
        with torch.enable_grad(), _without_cudnn() if self.recurrent else nullcontext():
            gradients = torch.autograd.grad(self.objective(*learnt, measure=measure), learnt)
        for buffer, gradient in zip(self.state.gradients, gradients, strict=True):
            buffer.copy_(gradient)
        if self.any_frozen:
            self.state.gradients[0].mul_(self.free)

    def objective(self, position: Tensor, rho: Tensor | None = None, *, measure: bool) -> Tensor:
        """The objective on the current batch, in nats per image. `rho` may be the `stretch`."""
        state, feed, recipe = self.state, self.feed, self.recipe
        if rho is None:
            noise = list(state.weight_noise[0])
        elif recipe.per_weight:
            parts = zip(state.sigma[0], rho.split(state.layout.sizes), strict=True)
            noise = [sigma * stretch.exp() for sigma, stretch in parts]
        else:
            noise = list(rho.exp())
        weights = position if state.centre is None else state.centre[0] + position
        if recipe.noisy:
            draws = feed.draw(WEIGHTS, state.layout.size)[0].split(state.layout.sizes)
            weights = weights + torch.cat([noise[0] * draws[0], noise[1] * draws[1]])

        x, samples = feed.x()[0], recipe.training_samples
        latent_noise = feed.draw(LATENTS, feed.batch * samples, self.latents)[0]
        parameters = state.layout.unflatten(weights)
        with _in_bfloat16(feed.device) if self.narrows else nullcontext():
            outputs = functional_call(self.vae, parameters, (x, latent_noise))
        logits, mean, log_sd, z = (each.float() for each in outputs)
        x = for_each_draw(x, len(z))
        losses = self.likelihood.training_loss(logits, x, recipe.clamp_rule)

        kl = position.new_zeros(2)
        if samples > 1:
            ratios = log_density_ratio(z, latent_noise, log_sd).view(-1, samples)
            objective = importance_weighted(losses.view(-1, samples), ratios, state.beta[0]).mean()
        elif rho is None:
            marginal = recipe.objective == "marginal-kl"
            rates = marginal_rate(z, mean, log_sd, feed.count) if marginal else rate(mean, log_sd)
            objective = losses.mean() + state.beta[0] * rates.mean()
        else:
            terms = state.sums(position.square()), state.noise_price(rho)
            kl, attenuated = state.kl(*terms), state.attenuated_kl(*terms)[0]
            objective = self.scale * bound_objective(
                recipe.objective, losses / self.scale, attenuated, state.n[0], state.delta[0]
            )

        if measure:
            with torch.no_grad():
                loss = self.likelihood.loss(logits, x).mean()
                shown = objective + (loss - losses.mean())  # curves show the certified loss
                values = [shown, loss, rate(mean, log_sd).mean(), kl.sum(), *state.noise()[0]]
                self.measures.copy_(torch.stack(values))
        return objective


def _is_built_in(vae: VAE) -> bool:
    return all(type(m) in BUILT_IN_LAYERS and not is_altered(m) for m in vae.modules())


def _in_bfloat16(device: torch.device) -> torch.autocast:
    """Autocast's cache of narrowed weights must not outlive a step, nor enter a CUDA graph."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in evaluation mode. PyTorch's own have.

    `cudnn.flags` would do, but it fails once the caller has set an `fp32_precision`.
    """
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
