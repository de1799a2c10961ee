"""A network whose weights are drawn from N(its own, levels^2) as it meets each image.

The `averaged` bound needs a fresh draw for each image, and all of an image's latents must meet
that same draw. A draw for each latent would score the mixture of the networks, whose likelihood
is higher than theirs on average and which the bound does not cover.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from gibbsvi.runs import derive_seed
from vae_certificates.certification.weights import Levels, level_of, perturb, weights_of
from vae_certificates.data.split import frozen_stream
from vae_certificates.model import VAE


def _stream(seed: int) -> np.random.RandomState:
    return frozen_stream(derive_seed(seed, "weights of each image"))


def redrawing(network: VAE, levels: Levels, seed: int) -> Callable[[], None]:
    """A function that gives `network` new weights, around those that it has now."""
    return partial(perturb, network, weights_of(network), levels, _stream(seed))


def add_noise_to_outputs(network: VAE, levels: Levels, seed: int) -> None:
    """Make every row that passes through a perceptron meet weights of its own, at little cost."""
    stream = _stream(seed)
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if isinstance(levels, dict):
            each = (levels[f"{name}.{key}"].square() for key in ("weight", "bias"))
            spread = partial(_spread_of_each, *(variance.to(layer.weight) for variance in each))
        else:
            spread = partial(_shared_spread, level_of(name, levels))
        layer.register_forward_hook(partial(_add_output_noise, spread, stream))


def _shared_spread(level: float, x: Tensor) -> Tensor:
    return level * (x.square().sum(-1, keepdim=True) + 1).sqrt()


def _spread_of_each(of_matrix: Tensor, of_bias: Tensor, x: Tensor) -> Tensor:
    return nn.functional.linear(x.square(), of_matrix, of_bias).sqrt()


def _add_output_noise(
    spread: Callable[[Tensor], Tensor],
    stream: np.random.RandomState,
    _: nn.Module,
    inputs: tuple[Tensor],
    output: Tensor,
) -> Tensor:
    """Noise N(0, s^2) on a linear layer's weights and bias adds N(0, sum of s^2 x^2, with x = 1 for
    the bias) to each output, independently. This is exact where a layer meets each image once."""
    draws = torch.from_numpy(stream.standard_normal(output.shape)).to(output)
    return output + spread(inputs[0]) * draws
