"""Coordinates in which a hierarchy is nearly Gaussian.

In a hierarchy a few coordinates, the scales, set the widths of the others, and no one step size
suits the whole posterior. The risk's curvature across coordinate j is then near exp(b_j . u + d_j),
where b_j is 0 but at the scales. The prior's precision adds to it, so the width is proportional to

    w_j(u) = (1 + exp(b_j . u + d_j) / precision_j)^(-1/2),   and we put   u_j = c_j + w_j v_j.

A scale keeps its own coordinate, which makes the map triangular and its Jacobian the product of the
widths. So a poor fit can slow a sampler in v, but cannot change what it samples. This is partial
centring (Papaspiliopoulos, Roberts and Sköld, "A general framework for the parametrization of
hierarchical models"), with b read off the loss by regression.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from gibbsvi.core.prior import standard_normal
from gibbsvi.core.target import Target

MAX_DIMENSION = 256  # the fit takes 2p evaluations of the risk at each of its points
MAX_SCALES = 3  # for one coordinate
UNEXPLAINED = 0.35  # the most of the variance of a log curvature that its scales may leave
STEADY = 0.05  # a log curvature with a smaller sd needs no scale
NEVER = -800.0  # an offset at which the width is exactly 1


@dataclass(frozen=True)
class Scales:
    slopes: Tensor  # (r, p, p): column j is b_j
    offset: Tensor  # (r, 1, p): d_j, less the log of the prior's precision
    centre: Tensor  # (r, 1, p)

    def take(self, rows: np.ndarray) -> "Scales":
        return Scales(self.slopes[rows], self.offset[rows], self.centre[rows])

    def widths(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """log w, and its slope in b . u. The points (r, m, p) may be u or v, which share scales."""
        exponent = torch.baddbmm(self.offset, points, self.slopes)
        return softplus(exponent, threshold=40).mul_(-0.5), exponent.sigmoid().mul_(-0.5)

    def to_v(self, u: Tensor, slope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """v, the log Jacobian, and the gradient in v, given the log density's gradient in u."""
        log_width, rate = self.widths(u)
        width = log_width.exp()
        v = (u - self.centre) / width
        return v, log_width.sum(-1), self.pulled(slope, v, width, rate)

    def pulled(self, slope: Tensor, v: Tensor, width: Tensor, rate: Tensor) -> Tensor:
        direct = slope * width
        return torch.baddbmm(direct, torch.addcmul(rate, direct * v, rate), self.slopes.mT)

    def jacobian(self, u: Tensor) -> Tensor:
        """du/dv (r, p, p) at one point (r, 1, p) of each posterior."""
        log_width, rate = self.widths(u)
        return log_width[:, 0].exp().diag_embed() + ((u - self.centre) * rate * self.slopes).mT


def _log_curvatures(target: Target, points: Tensor, steps: Tensor) -> Tensor:
    """Of beta times the risk across each coordinate, at points (r, m, p). NaN where it is <= 0."""
    offsets = torch.cat([steps.diag_embed(), -steps.diag_embed(), 0 * steps[:, None]], 1)
    p, search, found = steps.shape[1], target.for_search(), []
    for some in points.split(max(1, 2**20 // offsets.numel()), 1):
        risks = search.risk((some[:, :, None] + offsets[:, None]).flatten(1, 2))
        risks = risks.view(len(target), some.shape[1], -1)
        found.append(risks[..., :p] + risks[..., p:-1] - 2 * risks[..., -1:])
    return (torch.cat(found, 1) * (target.beta[:, None] / steps.square())[:, None]).log()


def _sparse_regression(x: Tensor, y: Tensor) -> Tensor:
    """Slopes (r, k, j) of each column j of y on a few other columns k of x, or 0 if none serve.

    Both are centred, and x is standardised. Columns are added greedily, while they pay.
    """
    (count, size, p), total = x.shape, y.square().sum(1)
    gram, cross = x.mT @ x / size, x.mT @ y / size
    slopes = best = torch.zeros_like(cross)
    taken, chosen = torch.eye(p, dtype=torch.bool).repeat(count, 1, 1), []
    lowest = torch.full_like(total, torch.inf)
    for number in range(1, min(MAX_SCALES, p - 1) + 1):
        chosen.append((cross - gram @ slopes).abs().masked_fill(taken, -1).argmax(1))
        which = torch.stack(chosen, 1)
        taken.scatter_(1, which, True)
        rows, columns = torch.arange(count)[:, None, None, None], which.mT
        small = gram[rows, columns[..., None], columns[..., None, :]] + 1e-9 * torch.eye(number)
        found = torch.linalg.solve_ex(small, cross.gather(1, which).mT).result
        slopes = torch.zeros_like(cross).scatter(1, which, found.mT)
        left = (y - x @ slopes).square().sum(1) / total
        cost = (left + 0.02).log() + number / 2
        better = (cost < lowest) & (left < UNEXPLAINED) & (total > size * STEADY**2)
        best, lowest = torch.where(better[:, None], slopes, best), torch.where(better, cost, lowest)
    return best


def _points_needed(p: int) -> int:
    """So that chance explains no curvature."""
    return 16 + round(6 * math.log(p))


def fit_scales(target: Target, u: Tensor, frame: Tensor) -> Scales | None:
    """From rough draws (r, m, p) and a root of their covariance. None if there are no scales."""
    size, p = u.shape[1:]
    if not 1 < p <= MAX_DIMENSION:
        return None
    points = u[:, np.linspace(0, size - 1, min(size, _points_needed(p))).astype(int)]
    given_the_rest = torch.linalg.inv_ex(frame).inverse.norm(dim=1).reciprocal()
    curvatures = _log_curvatures(target, points, given_the_rest / 2)
    curvatures[~curvatures.isfinite()] = torch.nan
    level = curvatures.nanmean(1, keepdim=True)
    sd, mean = torch.std_mean(points, 1, keepdim=True)
    slopes = _sparse_regression(
        ((points - mean) / sd).nan_to_num(0), (curvatures - level).nan_to_num(0)
    )

    # Of two coordinates that seem to scale each other, the one that explains more is the scale.
    strength = slopes.square().sum(2)
    slopes = slopes * (strength[:, :, None] > strength[:, None])
    slopes = (slopes * ~slopes.any(2)[:, None] / sd.mT).nan_to_num(0, 0, 0)
    scaled = slopes.any(1, keepdim=True)
    if not scaled.any():
        return None
    offset = torch.where(scaled, level - mean @ slopes + 2 * target.prior.scale.log(), NEVER)

    # u / w = c / w + v, so the likeliest c is the slope of a regression of u / w on 1 / w.
    stretch = Scales(slopes, offset, 0 * mean).widths(u)[0].neg().exp()
    lever = stretch - stretch.mean(1, keepdim=True)
    centre = (lever * stretch * (u - mean)).sum(1, True) / lever.square().sum(1, True)
    return Scales(slopes, offset, (mean + centre.nan_to_num(0, 0, 0)) * scaled)


def lone_scale(target: Target, mean: Tensor, chol: Tensor, rng: np.random.Generator) -> Tensor:
    """Each posterior's only scale near a mode (r, p), or -1 if it has none or several."""
    count, p = mean.shape
    u = mean[:, None] + standard_normal(rng, count, _points_needed(p), p) @ chol.mT
    if (scales := fit_scales(target, u, chol)) is None:
        return torch.full((count,), -1)
    is_scale = scales.slopes.any(2)
    return torch.where(is_scale.sum(1) == 1, is_scale.int().argmax(1), -1)
