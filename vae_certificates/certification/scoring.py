"""Each image's clamped reconstruction loss, at full precision and from replayable randomness.

The network runs in float32 and in evaluation mode; losses are formed and summed in float64. Each
image gets one latent z of its own, which keeps the losses independent and costs no delta.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gibbsvi.runs import InputError, derive_seed
from vae_certificates.certification.precision import full_precision
from vae_certificates.certification.weights import Levels, level_of, perturb, weights_of
from vae_certificates.data.dataset import Pixels
from vae_certificates.data.split import frozen_stream
from vae_certificates.model import VAE, Pass, clamped_loss, loss_range, rate
from vae_certificates.training.engines.perceptron import perceptron_sizes

_BATCH = 500
_BATCH_PIXELS = 2**22


@dataclass(frozen=True)
class Scores:
    """Each image's loss, and the mean of KL(q(z|x) || p(z)), in nats."""

    losses: NDArray[np.float64]
    rate: float


def score(vae: VAE, images: Pixels, p_min: float, seed: int, device: torch.device) -> Scores:
    """The losses of one fixed network."""
    network, latents = _placed(vae, images, device)
    return _score(network, latents, images, p_min, seed, device)


def score_stochastic(
    vae: VAE,
    levels: Levels,
    images: Pixels,
    p_min: float,
    seed: int,
    device: torch.device,
    *,
    independent: bool = True,
) -> Scores:
    """The losses when every image meets its own draw of the weights from N(vae's, levels^2).

    Unless they must be `independent`, as in a bound, a batch may share a draw, which is quicker.
    """
    network, latents = _placed(vae, images, device)
    stream = frozen_stream(derive_seed(seed, "weights of each image"))
    if perceptron_sizes(network) is None:
        each = _image_by_image if independent else _batch_by_batch
        forward = partial(each, network, weights_of(vae), levels, stream)
        return _score(forward, latents, images, p_min, seed, device)
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if isinstance(levels, dict):
            variances = (levels[f"{name}.{key}"].square().to(device) for key in ("weight", "bias"))
            spread = partial(_spread_of_each, *variances)
        else:
            spread = partial(_shared_spread, level_of(name, levels))
        layer.register_forward_hook(partial(_add_output_noise, spread, stream))
    return _score(network, latents, images, p_min, seed, device)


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


def _batch_by_batch(
    network: VAE,
    centre: dict[str, Tensor],
    levels: Levels,
    stream: np.random.RandomState,
    x: Tensor,
    noise: Tensor,
) -> Pass:
    perturb(network, centre, levels, stream)
    return network(x, noise)


def _image_by_image(
    network: VAE,
    centre: dict[str, Tensor],
    levels: Levels,
    stream: np.random.RandomState,
    x: Tensor,
    noise: Tensor,
) -> Pass:
    passes = []
    for row in range(len(x)):
        perturb(network, centre, levels, stream)
        passes.append(network(x[[row, row]], noise[[row, row]]))  # some modules squeeze one row
    return Pass(*(torch.stack([both[0] for both in field]) for field in zip(*passes, strict=True)))


@torch.no_grad()
def _score(
    forward: Callable[[Tensor, Tensor], Pass],
    latents: int,
    images: Pixels,
    p_min: float,
    seed: int,
    device: torch.device,
) -> Scores:
    stream = frozen_stream(seed)
    size = max(4, min(_BATCH, _BATCH_PIXELS // images.shape[1]))
    losses, rates = [], []
    with full_precision(device):
        for batch in np.array_split(images, -(-len(images) // size)):
            x = torch.tensor(batch)
            noise = torch.from_numpy(stream.standard_normal((len(x), latents))).float()
            out = forward(x.to(device), noise.to(device))
            losses.append(clamped_loss(out.logits.cpu().double(), x, p_min))
            rates.append(rate(out.mean.cpu().double(), out.log_sd.cpu().double()))
    values = torch.cat(losses).numpy()
    if np.isnan(values).any():
        raise InputError(
            f"The network's output is NaN for {np.isnan(values).sum():,} of {len(values):,} "
            "images, so there is no certificate."
        )
    return Scores(
        values.clip(0, loss_range(images.shape[1], p_min)), torch.cat(rates).mean().item()
    )


@torch.no_grad()
def _placed(vae: VAE, images: Pixels, device: torch.device) -> tuple[VAE, int]:
    """A copy on the device, in evaluation mode, and its number of latents."""
    network = copy.deepcopy(vae).to(device).eval()
    with full_precision(device):
        mean, _ = network.encoder(torch.tensor(images[[0, 0]]).to(device))
    return network, mean.shape[1]


@torch.no_grad()
def pictures(
    vae: VAE, images: Pixels, seed: int, device: torch.device
) -> dict[str, NDArray[np.uint8]]:
    """`images`, their reconstructions and as many samples, as pixel probabilities from 0 to 255."""
    network, latents = _placed(vae, images, device)
    x = torch.tensor(images).to(device)
    draws = frozen_stream(seed).standard_normal((2, len(x), latents))
    noise, codes = torch.from_numpy(draws).float().to(device)
    with full_precision(device):
        shown = {
            "originals": x,
            "reconstructions": network(x, noise).logits.sigmoid(),
            "samples": network.decoder(codes).sigmoid(),
        }
    return {name: (255 * rows.cpu()).round().byte().numpy() for name, rows in shown.items()}
