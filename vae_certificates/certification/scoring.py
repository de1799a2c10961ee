"""Each image's loss, at full precision and from replayable randomness.

The network runs in float32 and in evaluation mode; losses are formed and summed in float64. Each
image gets one latent z of its own, which keeps the losses independent and costs no delta.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gibbsvi.runs import InputError, check_number, derive_seed
from vae_certificates.certification.precision import full_precision
from vae_certificates.certification.weights import Levels, level_of, perturb, weights_of
from vae_certificates.data.dataset import Pixels
from vae_certificates.data.split import frozen_stream
from vae_certificates.likelihoods import Likelihood
from vae_certificates.model import VAE, Pass, rate
from vae_certificates.training.engines.perceptron import perceptron_sizes

_BATCH = 500
_BATCH_PIXELS = 2**22
_ROUNDING = 1e-6  # of the loss's range

Forward = Callable[[Tensor, Tensor], Pass]


@dataclass(frozen=True)
class Scores:
    """Each image's loss, and the mean of KL(q(z|x) || p(z)), in nats."""

    losses: NDArray[np.float64]
    rate: float


@torch.no_grad()
def score(
    vae: VAE,
    images: Pixels,
    likelihood: Likelihood,
    seed: int,
    device: torch.device,
    levels: Levels | None = None,
    independent: bool = True,
) -> Scores:
    """The losses of `vae`. With `levels`, each image meets weights drawn from N(vae's, levels^2).

    Unless they must be `independent`, as in a bound, a batch may share a draw, which is quicker.
    """
    network, latents = _placed(vae, images, device)
    forward = network if levels is None else _with_noise(network, levels, seed, independent)
    stream = frozen_stream(seed)
    size = max(4, min(_BATCH, _BATCH_PIXELS // images.shape[1]))
    losses, rates = [], []
    with full_precision(device):
        for batch in np.array_split(images, -(-len(images) // size)):
            x = torch.tensor(batch)
            noise = torch.from_numpy(stream.standard_normal((len(x), latents))).float()
            out = forward(x.to(device), noise.to(device))
            losses.append(likelihood.loss(out.logits.cpu().double(), x.double()))
            rates.append(rate(out.mean.cpu().double(), out.log_sd.cpu().double()))
    values = torch.hstack(losses).double().numpy()
    return Scores(_in_range(values, likelihood, *images.shape), torch.cat(rates).mean().item())


def _in_range(losses: np.ndarray, likelihood: Likelihood, count: int, pixels: int) -> np.ndarray:
    """Only rounding is clipped. To clip more would certify a lower loss than the stated one."""
    ceiling = check_number("loss_range", likelihood.loss_range(pixels), low=0, low_open=True)
    if losses.shape != (count,):
        raise InputError(f"The likelihood {likelihood.name!r} must give one loss for each image.")
    if np.isnan(losses).any():
        raise InputError(
            f"The network's output is NaN for {np.isnan(losses).sum():,} of {count:,} images, so "
            "there is no certificate."
        )
    clipped = losses.clip(0, ceiling)
    if np.abs(losses - clipped).max() > _ROUNDING * ceiling:
        raise InputError(
            f"The likelihood {likelihood.name!r} gives losses from {losses.min():g} to "
            f"{losses.max():g}, outside its range of 0 to {ceiling:g}, so there is no certificate."
        )
    return clipped


def check_range(likelihood: Likelihood, images: Pixels) -> None:
    """Try outputs far wilder than a trained decoder's, since the range must hold for any."""
    x = torch.as_tensor(np.stack([*images[:2], 0 * images[0], 0 * images[0] + 1])).float()
    shape = len(x), likelihood.outputs_per_pixel * x.shape[1]
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for outputs in (1e4 * noise, 30 * noise, torch.full(shape, 1e4), torch.full(shape, -1e4)):
        losses = likelihood.loss(outputs, x).double().numpy()
        _in_range(np.where(np.isnan(losses), 0, losses), likelihood, *x.shape)


def _with_noise(network: VAE, levels: Levels, seed: int, independent: bool) -> Forward:
    """`network`, which this changes, under fresh weights for each image or else each batch."""
    stream = frozen_stream(derive_seed(seed, "weights of each image"))
    centre = weights_of(network)

    def together(x: Tensor, noise: Tensor) -> Pass:
        perturb(network, centre, levels, stream)
        return network(x, noise)

    def apart(x: Tensor, noise: Tensor) -> Pass:
        twice = ([row, row] for row in range(len(x)))  # some modules squeeze a single row
        fields = zip(*(together(x[rows], noise[rows]) for rows in twice), strict=True)
        return Pass(*(torch.stack([both[0] for both in field]) for field in fields))

    if perceptron_sizes(network) is None:
        return apart if independent else together
    for name, layer in network.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        if isinstance(levels, dict):
            each = (levels[f"{name}.{key}"].square() for key in ("weight", "bias"))
            spread = partial(_spread_of_each, *(variance.to(layer.weight) for variance in each))
        else:
            spread = partial(_shared_spread, level_of(name, levels))
        layer.register_forward_hook(partial(_add_output_noise, spread, stream))
    return network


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


@torch.no_grad()
def _placed(vae: VAE, images: Pixels, device: torch.device) -> tuple[VAE, int]:
    """A copy on the device, in evaluation mode, and its number of latents."""
    network = copy.deepcopy(vae).to(device).eval()
    with full_precision(device):
        mean, _ = network.encoder(torch.tensor(images[[0, 0]]).to(device))
    return network, mean.shape[1]


@torch.no_grad()
def pictures(
    vae: VAE, images: Pixels, likelihood: Likelihood, seed: int, device: torch.device
) -> dict[str, NDArray[np.uint8]]:
    """`images`, their reconstructions and as many samples, as pixels from 0 to 255."""
    network, latents = _placed(vae, images, device)
    x = torch.tensor(images).to(device)
    draws = frozen_stream(seed).standard_normal((2, len(x), latents))
    noise, codes = torch.from_numpy(draws).float().to(device)
    with full_precision(device):
        shown = {
            "originals": x,
            "reconstructions": likelihood.mean(network(x, noise).logits),
            "samples": likelihood.mean(network.decoder(codes)),
        }
    return {name: (255 * rows.cpu()).round().byte().numpy() for name, rows in shown.items()}
