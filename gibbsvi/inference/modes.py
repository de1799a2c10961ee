"""Find each posterior's modes from several starts, and the Gaussian that fits at each.

Curvature comes from differences of gradients across one posterior standard deviation, not from
second derivatives. That is the scale which matters, and it also serves losses with kinks.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi.inference.lbfgs import Minimum, minimise
from gibbsvi.space import log_det, whiten
from gibbsvi.target import Target

CANDIDATES_PER_START = 16
SAME_MODE = 1.5  # in posterior sds
NEGLIGIBLE = 25.0  # nats below the best mode, before counting 2 more for each dimension


@dataclass(frozen=True)
class Modes:
    """Up to s modes for each posterior. Unused slots have log_mass = -inf."""

    mean: Tensor  # (r, s, p)
    chol: Tensor  # (r, s, p, p)
    log_mass: Tensor  # (r, s): Laplace's estimate, up to a constant


def lower_factor(root: Tensor) -> Tensor:
    """The Cholesky factor of root root^T, found without squaring the condition number."""
    lower = torch.linalg.qr(root.mT, mode="r").R.mT
    return lower * lower.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def spread_out(points: Tensor, scores: Tensor, count: int) -> Tensor:
    """Indices (r, count): the best point, then the better half's furthest from those chosen."""
    good = scores.topk(max(count, scores.shape[1] // 2)).indices
    points = points.take_along_dim(good[..., None], 1)
    chosen = [torch.zeros_like(good[:, :1])]
    distance = torch.full(good.shape, torch.inf, dtype=torch.float64)
    for _ in range(count - 1):
        latest = points.take_along_dim(chosen[-1][..., None], 1)
        distance = torch.minimum(distance, (points - latest).norm(dim=-1))
        chosen.append(distance.argmax(1, keepdim=True))
    return good.gather(1, torch.cat(chosen, 1))[:, :count]


def _climb(target: Target, origin: Tensor, frame: Tensor, passes: int) -> tuple[Tensor, Minimum]:
    """Ascend from origin (r, s, p) in coordinates x, where u = origin + frame x."""
    count, starts, p = origin.shape

    def objective(x: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # All starts on one data set go together, which costs little more than one of them.
        rows, row_of = np.unique(which // starts, return_inverse=True)
        moves = np.zeros((len(rows), starts, p))
        moves[row_of, which % starts] = x
        frames = frame[rows]
        values, slopes = target.take(rows).score(origin[rows] + torch.from_numpy(moves) @ frames.mT)
        wanted = (row_of, which % starts)
        return -values.numpy()[wanted], -(slopes @ frames).numpy()[wanted]

    found = minimise(objective, np.zeros((count * starts, p)), passes=passes, decrement=0.01)
    return origin + torch.from_numpy(found.x).view(count, starts, p) @ frame.mT, found


def _polish(target: Target, mean: Tensor, frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Alternate curvature and ascent until `frame` whitens the posterior at its mode."""
    mean, frame = mean.clone(), frame.clone()
    count, p = mean.shape
    height = torch.empty(count, dtype=torch.float64)
    rows = np.arange(count)
    for _ in range(16):
        axes = frame[rows].mT
        offsets = torch.cat([axes, -axes, torch.zeros_like(axes[:, :1])], 1)
        values, slopes = target.take(rows).score(mean[rows, None] + offsets)
        height[rows] = values[:, -1]
        slopes = slopes @ frame[rows]
        hessian = (slopes[:, p : 2 * p] - slopes[:, :p]) / 2
        curvatures, directions = torch.linalg.eigh((hessian + hessian.mT) / 2)
        curvatures = curvatures.abs().clamp(0.01, 1e4)
        curvatures[~values.isfinite().all(1)] = 16.0
        root = directions / curvatures.sqrt()[:, None]
        frame[rows] = frame[rows] @ root
        newton = slopes[:, -1:] @ root
        near = newton.norm(dim=(1, 2)) < 0.5
        mean[rows] += (near[:, None, None] * newton @ frame[rows].mT)[:, 0]
        far = rows[~near.numpy()]
        if len(far):
            mean[far] = _climb(target.take(far), mean[far, None], frame[far], 30)[0][:, 0]
        rows = rows[~(near & (curvatures.log().abs().amax(1) < 1.0)).numpy()]
        if not len(rows):
            break
    return mean, lower_factor(frame), height


def _distinct(modes: Modes) -> Modes:
    """Count a mode that several starts found only once, and drop the slots that nobody uses."""
    distance = whiten(modes.mean[:, None], modes.mean, modes.chol).norm(dim=-1)
    repeats = ((distance < SAME_MODE) & modes.log_mass.isfinite()[..., None]).triu(1).any(1)
    log_mass, order = modes.log_mass.masked_fill(repeats, -torch.inf).sort(descending=True)
    used = int(log_mass.isfinite().sum(1).max())
    rows, order = torch.arange(len(order))[:, None], order[:, :used]
    return Modes(modes.mean[rows, order], modes.chol[rows, order], log_mass[:, :used])


def find_modes(target: Target, rng: np.random.Generator, starts: int) -> Modes:
    """Climb from the prior's centre and from promising prior draws that lie far apart."""
    space, count = target.space, len(target)
    p = space.dimension
    candidates = space.sample(rng, count, CANDIDATES_PER_START * starts)
    picks = spread_out(candidates / space.scale, target.log_density(candidates), starts - 1)
    drawn = candidates.take_along_dim(picks[..., None], 1)
    origin = torch.cat([space.centre.expand(count, 1, p), drawn], 1)
    prior_frame = torch.diag(space.scale)
    peaks, found = _climb(target, origin, prior_frame.expand(count, p, p), 100)

    heights, order = torch.from_numpy(-found.value).view(count, starts).sort(descending=True)
    peaks = peaks.take_along_dim(order[..., None], 1)
    widths = torch.from_numpy(found.inverse_curvature).view(count, starts).gather(1, order)
    frames = widths.sqrt().clamp(1e-12, 1)[..., None, None] * prior_frame

    mean, chol, height = _polish(target, peaks[:, 0], frames[:, 0])
    modes = Modes(
        mean[:, None].repeat(1, starts, 1),
        chol[:, None].repeat(1, starts, 1, 1),
        torch.full_like(heights, -torch.inf),
    )
    modes.log_mass[:, 0] = (height + log_det(chol)).clamp(min=-1e300)
    elsewhere = whiten(peaks, mean, chol).norm(dim=-1) > SAME_MODE
    others = elsewhere & (heights > height[:, None] - NEGLIGIBLE - 2 * p)
    others[:, 0] = False
    if not others.any():
        return Modes(modes.mean[:, :1], modes.chol[:, :1], modes.log_mass[:, :1])
    rows = others.nonzero()[:, 0].numpy()
    mean, chol, height = _polish(target.take(rows), peaks[others], frames[others])
    modes.mean[others], modes.chol[others] = mean, chol
    modes.log_mass[others] = height + log_det(chol)
    return _distinct(modes)
