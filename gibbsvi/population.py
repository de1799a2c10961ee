"""The population risk of a problem: given exactly, the mean over a table, or estimated.

An estimate is the mean over a large reference sample, less its value at theta*. It errs in two
ways. The reference sample's minimiser is not theta*; minimisers of quarters of the sample show by
how much. And the sample's risk is not the true one; its folds show by how much.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gibbsvi.batching import pointwise
from gibbsvi.inference.modes import find_modes
from gibbsvi.inference.smc import run_smc
from gibbsvi.problem import Problem, simulate
from gibbsvi.runs import derive_seed
from gibbsvi.target import Target, make_target, risk_target

FOLDS = 16
COLD = 1e9  # a beta at which the prior no longer pulls the mode away from the risk's minimiser
SMALL = 2**13  # rows on which a global search, or a bound, is cheap


def _lowest_point(target: Target, warm: Target, rng: np.random.Generator, particles: int) -> Tensor:
    """The best of the modes of `target` and, if there are particles, of SMC's on `warm`."""
    found = [find_modes(target, rng, 16).mean] if target.continuous else []
    if particles:
        found.append(run_smc(warm, rng, particles)[0].flatten(1, 2))
    points = torch.cat(found, 1)
    return points[torch.arange(len(points)), target.risk(points).argmin(1)]


@dataclass(frozen=True, eq=False)
class Population:
    """`size` and `seed` name the reference sample, which is drawn when it is first needed."""

    problem: Problem
    continuous: bool
    size: int
    seed: int

    @property
    def kind(self) -> str:
        if self.problem.excess_risk is not None:
            return "exact"
        return "estimated" if self.problem._known.population is None else "table"

    def __getstate__(self) -> dict[str, object]:
        """A worker draws the sample for itself rather than receive it."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def rows(self) -> np.ndarray:
        table = self.problem._known.population
        if table is not None:
            return table
        return simulate(self.problem, derive_seed("reference", self.seed), self.size)

    def _target(self, rows: np.ndarray, parts: int, beta: float = 1.0) -> Target:
        each = len(rows) // parts
        data = rows[: each * parts].reshape(parts, each, -1)
        return make_target(self.problem, data, beta / each, self.continuous)

    @cached_property
    def _folds(self) -> Target:
        return self._target(self.rows, FOLDS if self.kind == "estimated" else 1)

    @cached_property
    def _small(self) -> Target:
        picked = np.random.default_rng(0).permutation(len(self.rows))[:SMALL]
        return self._target(self.rows[picked], 1)

    def excess_by_fold(self, theta: Tensor, star: Tensor | None, small: bool = False) -> Tensor:
        """Excess risks (folds, ...) of points (..., p). `small` trades accuracy for speed."""
        if self.problem.excess_risk is not None:
            return pointwise(self.problem.excess_risk)(theta)[None]
        assert star is not None
        target = self._small if small else self._folds
        u = self.problem._space.to_free(torch.cat([star[None], theta.flatten(end_dim=-2)]))
        risks = target.risk_blocks(u.expand(len(target), -1, -1), target.index)
        return (risks[:, 1:] - risks[:, :1]).unflatten(1, theta.shape[:-1])

    def _minimisers(self, parts: int, rng: np.random.Generator) -> Tensor:
        each = len(self.rows) // parts
        particles = 4000 if each <= SMALL else 0 if self.continuous else 200
        warm = self._target(self.rows, parts, 8.0 * each)
        u = _lowest_point(self._target(self.rows, parts, COLD), warm, rng, particles)
        return self.problem._space.to_theta(u)

    def minimise(self) -> tuple[Tensor, float]:
        """An estimate of theta*, and a generous estimate of the error it puts in excess risks."""
        rng, space = np.random.default_rng(derive_seed("minimiser", self.seed)), self.problem._space
        if self.problem.excess_risk is not None:
            beta = torch.tensor([COLD * 1e3], dtype=torch.float64)
            target = risk_target(space, pointwise(self.problem.excess_risk), beta, continuous=False)
            return space.to_theta(_lowest_point(target, target, rng, 1000))[0], 0.0
        if self.kind == "table":
            searches = torch.cat([self._minimisers(1, rng) for _ in range(3)])
            risks = self.excess_by_fold(searches, searches[0])[0]
            return searches[risks.argmin()], float(risks.mean() - risks.min())
        star = self._minimisers(1, rng)[0]
        return star, float(self.excess_by_fold(self._minimisers(4, rng), star).mean(0).abs().mean())
