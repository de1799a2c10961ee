"""Minimise a function of a Gaussian over the isotropic, diagonal or full-covariance family.

The search runs in coordinates whitened by the current Gaussian, renewed every few steps. There the
objective has about unit curvature whatever beta is, and a gradient is an error in standard
deviations. A constant-step stochastic optimiser has neither property, and stalls at large beta.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.numerics.lbfgs import minimise

FAMILIES = ("isotropic", "diagonal", "full")
PASSES = 20
Energy = Callable[[Tensor, Tensor, np.ndarray], Tensor]
"""(mean (b, p), chol (b, p, p), which candidates (b,)) -> values (b,)."""


@dataclass
class Candidates:
    """Gaussians under optimisation, each with its latest value and largest whitened slope."""

    mean: Tensor
    chol: Tensor
    frame: Tensor | None  # a root of the posterior's covariance, where that is not chol
    value: np.ndarray
    slope: np.ndarray

    @staticmethod
    def at(mean: Tensor, chol: Tensor, frame: Tensor | None = None) -> "Candidates":
        value, slope = np.full((2, len(mean)), np.inf)
        return Candidates(mean.clone(), chol.clone(), frame, value, slope)

    def take(self, rows: np.ndarray) -> "Candidates":
        frame = None if self.frame is None else self.frame[rows]
        return Candidates(
            self.mean[rows], self.chol[rows], frame, self.value[rows], self.slope[rows]
        )

    def put(self, rows: np.ndarray, some: "Candidates") -> None:
        self.mean[rows], self.chol[rows] = some.mean, some.chol
        self.value[rows], self.slope[rows] = some.value, some.slope


def restrict(chol: Tensor, family: str) -> Tensor:
    """The member of a family that is closest, in KL(q || .), to N(0, chol chol^T)."""
    if family == "full":
        return chol
    identity = torch.eye(chol.shape[-1], dtype=chol.dtype)
    precisions = torch.linalg.solve_triangular(chol, identity, upper=False).square().sum(-2)
    if family == "isotropic":
        precisions = precisions.mean(-1, keepdim=True).expand_as(precisions)
    return torch.diag_embed(precisions.rsqrt())


def _displace(
    x: Tensor, mean: Tensor, chol: Tensor, frame: Tensor, family: str
) -> tuple[Tensor, Tensor]:
    """Apply x = (shift of the mean, log scales, shears), each scaled to unit curvature."""
    p = mean.shape[-1]
    mean = mean + (frame @ x[:, :p, None])[..., 0]
    if family == "isotropic":
        return mean, chol * (x[:, p, None, None] / math.sqrt(2 * p)).exp()
    scales = (x[:, p : 2 * p] / math.sqrt(2)).exp()
    if family == "diagonal":
        return mean, chol * scales[:, None]
    factor = torch.diag_embed(scales)
    below = torch.tril_indices(p, p, -1)
    factor[:, below[0], below[1]] = x[:, 2 * p :]
    return mean, chol @ factor


def _stiffness(energy: Energy, mean: Tensor, chol: Tensor, rows: np.ndarray) -> Tensor:
    """The energy's curvature in the log scale, relative to that of a KL penalty."""
    log_scale = torch.zeros(2, len(rows), dtype=torch.float64)
    log_scale[1] = -0.1
    log_scale.requires_grad_()
    total = sum(energy(mean, chol * shift.exp()[:, None, None], rows).sum() for shift in log_scale)
    (slopes,) = torch.autograd.grad(torch.as_tensor(total), log_scale)
    return ((slopes[0] - slopes[1]).abs() / (0.2 * mean.shape[-1])).nan_to_num(1.0).clamp(1e-30)


def _round(
    energy: Energy,
    fits: Candidates,
    rows: np.ndarray,
    family: str,
    tolerance: float,
    rescale: bool,
    stop: Callable[[], bool],
) -> np.ndarray:
    """One L-BFGS run in fixed coordinates. Returns whether each candidate needs another."""
    mean, chol = fits.mean[rows], fits.chol[rows]
    p = mean.shape[-1]
    unit = _stiffness(energy, mean, chol, rows) if rescale else torch.ones_like(mean[:, 0])
    frame = chol if fits.frame is None else fits.frame[rows] * unit.sqrt()[:, None, None]

    def objective(x: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        point = torch.from_numpy(x).requires_grad_()
        q = _displace(point, mean[which], chol[which], frame[which], family)
        values = energy(*q, rows[which]) / unit[which]
        return values.detach().numpy(), torch.autograd.grad(values.sum(), point)[0].numpy()

    size = {"isotropic": p + 1, "diagonal": 2 * p, "full": p * (p + 3) // 2}[family]
    found = minimise(
        objective, np.zeros((len(rows), size)), passes=PASSES, tolerance=tolerance, stop=stop
    )
    fits.mean[rows], fits.chol[rows] = _displace(
        torch.from_numpy(found.x), mean, chol, frame, family
    )
    fits.value[rows] = np.nan_to_num(found.value * unit.numpy(), nan=np.inf, posinf=np.inf)
    fits.slope[rows] = np.nan_to_num(np.abs(found.gradient).max(1), nan=np.inf)
    reshaped = np.abs(found.x[:, p:]).max(1) > 0.5
    return reshaped | ((fits.slope[rows] > tolerance) & found.x.any(1))


def descend(
    energy: Energy,
    fits: Candidates,
    rows: np.ndarray,
    family: str,
    tolerance: float,
    *,
    rounds: int = 25,
    rescale: bool = False,
    stop: Callable[[], bool] = lambda: False,
) -> None:
    """Improve some candidates in place. `rescale` is for penalties that do not curve like KL."""
    with torch.enable_grad():
        for done in range(rounds):
            if len(rows) and not (done and stop()):  # the first round gives each its value
                rows = rows[_round(energy, fits, rows, family, tolerance, rescale, stop)]
