"""The prior, seen in free coordinates.

Every method works on u in R^p, with theta = T(u) covering the prior's support. T is the identity
for a prior on all of R^p. For a uniform prior it is the normal distribution function, which makes
the prior on u standard normal. For any other support it is torch's own bijection. A Gaussian in u
therefore has a finite KL to a prior of bounded support, which a Gaussian in theta has not.
"""

from __future__ import annotations

import copy
import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from gibbsvi.runs import InputError

MAX_DIMENSION = 2000
_GLOBAL_GENERATOR = threading.Lock()


def standard_normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape))


def log_det(chol: Tensor) -> Tensor:
    """Log-determinant of triangular factors."""
    return chol.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def squared_length(points: Tensor) -> Tensor:
    """Along the last axis. On a short axis NumPy's einsum is several times faster than a sum."""
    if points.requires_grad:
        return (points * points).sum(-1)
    return torch.from_numpy(np.asarray(np.einsum("...p,...p->...", points.numpy(), points.numpy())))


def whiten(points: Tensor, mean: Tensor, chol: Tensor) -> Tensor:
    """Solve points = mean + z chol^T for z. Shapes: (..., m, p), (..., p), (..., p, p)."""
    centred = points - mean.unsqueeze(-2)
    return torch.linalg.solve_triangular(chol.mT, centred, upper=True, left=False)


def _in_float64(value: Any) -> Any:
    """A copy of a distribution, or of one of its parts, that holds float64 CPU tensors."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
    if isinstance(value, list):
        return [_in_float64(item) for item in value]
    if isinstance(value, dist.Distribution | dist.Transform):
        clone = copy.copy(value)
        clone.__dict__.update({name: _in_float64(part) for name, part in vars(clone).items()})
        clone.__dict__["_validate_args"] = False
        return clone
    return value


def _over_vectors(prior: dist.Distribution) -> dist.Distribution:
    """The prior as one distribution over vectors: scalars and batches become independent axes."""
    if len(prior.batch_shape) + len(prior.event_shape) > 1:
        shape = tuple(prior.batch_shape + prior.event_shape)
        raise InputError(f"the prior must draw vectors of shape (p,), but it draws shape {shape}")
    if prior.event_shape:
        return prior
    return dist.Independent(prior.expand(prior.batch_shape or torch.Size([1])), 1)


def _onto(support: Any) -> dist.Transform:
    """Torch's bijection from free coordinates onto a support, also for mixtures."""
    if isinstance(support, dist.constraints.independent):
        inner = _onto(support.base_constraint)
        return dist.IndependentTransform(inner, support.reinterpreted_batch_ndims)
    if hasattr(support, "base_constraint"):
        return _onto(support.base_constraint)
    try:
        return dist.biject_to(support)
    except NotImplementedError:
        raise InputError(f"torch has no transform onto the prior's support, {support}") from None


class Space:
    """A prior and its free coordinates. `gaussian` is (mean, chol) where the prior on u is one."""

    def __init__(self, prior: dist.Distribution) -> None:
        if not isinstance(prior, dist.Distribution):
            raise InputError(f"prior must be a torch distribution, not {type(prior).__name__}")
        self._prior = _over_vectors(_in_float64(prior))
        if self._prior.support is None or self._prior.support.is_discrete:
            raise InputError("the prior must be continuous; see `gibbsvi list` for finite sets")
        base = self._prior.base_dist if isinstance(self._prior, dist.Independent) else self._prior
        self._box = (base.low, base.high) if isinstance(base, dist.Uniform) else None
        self._transform = _onto(self._prior.support)
        self.dimension: int = self._transform.inverse_shape(self._prior.event_shape)[0]
        if self.dimension > MAX_DIMENSION:
            raise InputError(f"the prior has {self.dimension} dimensions; the limit is 2000")
        self.gaussian = self._gaussian_form(base)

        probe = self.sample(np.random.default_rng(0), 512)
        self.is_identity = torch.equal(self.to_theta(probe), probe)
        low, centre, high = probe.quantile(torch.tensor([0.16, 0.5, 0.84]).double(), dim=0)
        self.centre, self.scale = centre, (high - low) / 2
        if self.gaussian is not None:
            self.centre, self.scale = self.gaussian[0], self.gaussian[1].norm(dim=-1)
            identity, chol = torch.eye(self.dimension, dtype=torch.float64), self.gaussian[1]
            self._whitener = whiten(identity, 0 * self.centre, chol)
            self._shifted = bool(self.centre.any())
            self._round = torch.equal(chol, chol[0, 0] * identity)
            self._log_height = -float(log_det(chol)) - self.dimension * math.log(2 * math.pi) / 2

    def _gaussian_form(self, base: dist.Distribution) -> tuple[Tensor, Tensor] | None:
        if isinstance(base, dist.MultivariateNormal):
            return base.loc, base.scale_tril
        if isinstance(base, dist.Normal):
            return base.loc, torch.diag(base.scale)
        if isinstance(base, dist.Uniform):
            return torch.zeros_like(base.low), torch.diag(torch.ones_like(base.low))
        return None

    def to_theta(self, u: Tensor) -> Tensor:
        if self._box is not None:
            # torch's ndtr is 0 below -8.3, and many losses are undefined on the boundary itself.
            low, high = self._box
            theta = low + (high - low) / 2 * torch.erfc(u / -math.sqrt(2))
            return theta.clamp(low.nextafter(high), high.nextafter(low))
        return self._transform(u)

    def to_free(self, theta: Tensor) -> Tensor:
        if self._box is not None:
            low, high = self._box
            return torch.special.ndtri(((theta - low) / (high - low)).clamp(1e-300, 1 - 1e-16))
        return self._transform.inv(theta)

    def _whiten(self, u: Tensor) -> Tensor:
        """For a Gaussian prior. Most are centred and round, and need one product by a number."""
        centred = u - self.centre if self._shifted else u
        return centred * self._whitener[0, 0] if self._round else centred @ self._whitener

    def log_prior(self, u: Tensor) -> Tensor:
        """Normalised log density of the prior on u: (..., p) -> (...)."""
        if self.gaussian is None:
            theta = self._transform(u)
            return self._prior.log_prob(theta) + self._transform.log_abs_det_jacobian(u, theta)
        return self._log_height - squared_length(self._whiten(u)) / 2

    def prior_score(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """`log_prior` and its gradient."""
        if self.gaussian is not None:
            z = self._whiten(u)
            return self._log_height - squared_length(z) / 2, -z @ self._whitener.T
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            values = self.log_prior(u)
            return values.detach(), torch.autograd.grad(values.sum(), u)[0]

    def sample(self, rng: np.random.Generator, *shape: int) -> Tensor:
        """Prior draws of u, of shape (*shape, p)."""
        if self.gaussian is not None:
            mean, chol = self.gaussian
            return mean + standard_normal(rng, *shape, self.dimension) @ chol.T
        # torch distributions accept no generator, so borrow the global one and put it back.
        with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return self.to_free(self._prior.sample(torch.Size(shape)))
