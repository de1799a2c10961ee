"""log p(x|z) for many draws of each image, in less time than the decoder takes to make them.

A likelihood's own `log_prob` is right for any outputs and has a gradient, but on a CPU its
log-sigmoids cost about as much as the paper's whole decoder. The built-in likelihoods' masses are
products of sigmoids, in which nothing cancels, so one logarithm of that product is as accurate
unless it underflows. The few draws for which it does are left to `log_prob`.

Shapes: B images, K draws, D pixels.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vae_certificates.likelihoods import LOG_SCALES, Bernoulli, DiscretisedLogistic, Likelihood

_FAR = 1e20  # an end level's outer edge


class LogProbs:
    """Keeps its working memory between calls: fresh pages would cost more than the arithmetic."""

    def __init__(self) -> None:
        self.memory = torch.empty(0)

    def __call__(self, likelihood: Likelihood, outputs: Tensor, x: Tensor) -> Tensor:
        """(B, K), for `outputs` (B, K, ...) and images (B, 1, D) on the likelihood's levels."""
        kind = type(likelihood)
        if kind is Bernoulli and not outputs.is_cpu:  # with nothing to read back from the device
            return logsigmoid(outputs * (2 * x - 1)).sum(-1)
        if kind not in _PRODUCTS or not outputs.is_cpu or outputs.shape[1] == 1:
            return likelihood.log_prob(outputs, x)
        shape = 3, *outputs.shape[:2], x.shape[-1]
        if len(self.memory) < math.prod(shape):
            self.memory = torch.empty(math.prod(shape), dtype=outputs.dtype)
        values = _PRODUCTS[kind](outputs, x, self.memory[: math.prod(shape)].view(shape))
        if not math.isfinite(values.sum()):
            image, draw = (~values.isfinite()).nonzero(as_tuple=True)
            values[image, draw] = likelihood.log_prob(outputs[image, draw], x[image, 0])
        return values

    def of_probabilities(self, p: Tensor, x: Tensor) -> Tensor:
        """The same under Bernoulli, without going through logits. As in PyTorch's cross-entropy, a
        pixel that is given probability 0 costs 100 nats. A probability outside [0, 1] gives NaN."""
        if len(self.memory) < p.numel():
            self.memory = torch.empty(p.numel(), dtype=p.dtype)
        logs = torch.addcmul(1 - x, 2 * x - 1, p, out=self.memory[: p.numel()].view(p.shape)).log_()
        if logs.view(torch.int32).max() > 0:  # signs agree, and an integer maximum is far quicker
            logs[logs > 0] = math.nan
        values = logs.sum(-1)
        return values if math.isfinite(values.sum()) else logs.clamp_(min=-100).sum(-1)


def _bernoulli(outputs: Tensor, x: Tensor, spare: Tensor) -> Tensor:
    return torch.mul(outputs, 2 * x - 1, out=spare[0]).sigmoid_().log_().sum(-1)


def _logistic(outputs: Tensor, x: Tensor, spare: Tensor) -> Tensor:
    """A bin with standardised edges a and b has mass sigmoid(b) sigmoid(-a) (1 - exp(a - b)). With
    t = tanh((b - a) / 2), which is quicker than expm1, the last factor is 2t / (1 + t)."""
    top = DiscretisedLogistic.levels - 1
    level = (x * top).round()
    upper = ((level + 0.5) / top).masked_fill_(level == top, _FAR)
    lower = ((level - 0.5) / top).masked_fill_(level == 0, -_FAR)
    half = torch.full_like(x, 0.5 / top).masked_fill_(level % top == 0, _FAR)
    (location, log_scale), (mass, other, steepness) = outputs.chunk(2, dim=-1), spare
    torch.clamp(log_scale, *LOG_SCALES, out=steepness).neg_().exp_()
    torch.sub(upper, location, out=mass).mul_(steepness).sigmoid_()
    mass.mul_(torch.sub(location, lower, out=other).mul_(steepness).sigmoid_())
    t = steepness.mul_(half).tanh_()
    return mass.mul_(t).div_(t.lerp_(t.new_ones(()), 0.5)).log_().sum(-1)


_PRODUCTS = {Bernoulli: _bernoulli, DiscretisedLogistic: _logistic}
