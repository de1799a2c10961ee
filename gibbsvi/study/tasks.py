"""The work of a study: estimate theta*, compute each bound, and fit each block of replicates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gibbsvi import bounds
from gibbsvi.core.problem import simulate
from gibbsvi.core.target import resolve_device
from gibbsvi.evaluation.metric import Metric, Subject, measure
from gibbsvi.evaluation.oracle import oracle_value
from gibbsvi.evaluation.population import Population
from gibbsvi.fitting.loss_range import check_range_at
from gibbsvi.inference.method import Bound, Method
from gibbsvi.problems.common import SolvedProblem
from gibbsvi.runs import Output, TaskContext, derive_seed
from gibbsvi.runs.tasks import Spec

CHECKED_DRAWS = 2  # of each fit, at which every row is held to the loss's range


def _data_seeds(seed: int, spec: Spec) -> list[int]:
    """A data set is named by its size and number alone, so every method and lam sees the same."""
    return [derive_seed("data", seed, spec["n"], spec["start"] + i) for i in range(spec["size"])]


@dataclass(frozen=True)
class Solution:
    """The tasks of a `SolvedCase`."""

    problem: SolvedProblem
    seed: int

    def run(self, star: list[float] | None, context: TaskContext) -> Output:
        problem, spec = self.problem, context.spec
        n, lam = spec["n"], spec["lam"]
        if problem.bound and spec["task"] == "bound":
            return Output({"name": "prior mass", "bounds": {"excess_risk": problem.bound(n, lam)}})
        seeds = _data_seeds(self.seed, spec)[: None if problem.random else 1]
        values = [problem.excess(spec["method"], n, lam, np.random.default_rng(s)) for s in seeds]
        excess = np.resize(values, spec["size"])
        arrays = {"excess_risk": excess, "excess_risk.error": np.zeros_like(excess)}
        return Output(arrays=arrays | {"converged": np.isfinite(excess)})


@dataclass(frozen=True)
class Simulation:
    """The tasks of a `SimulatedCase`. Methods and metrics travel with it, and not by name."""

    population: Population
    methods: Mapping[str, Method]
    metrics: Sequence[Metric]

    def run(self, star: list[float] | None, context: TaskContext) -> Output:
        """`star` is what the task "minimiser" found, where the problem does not give theta*."""
        if context.spec["task"] == "minimiser":
            found, error = self.population.minimise()
            return Output({"theta_star": found.tolist(), "error": error})
        theta = torch.as_tensor(star or self.population.problem.theta_star, dtype=torch.float64)
        if context.spec["task"] == "bound":
            return self._bound(context.spec, theta)
        return self._fit(context.spec, theta, resolve_device(context.device))

    def _bound(self, spec: Spec, star: Tensor) -> Output:
        """Bounds by metric. All rest on the oracle inequality's infimum, or on a bound for it."""
        population, n, lam = self.population, spec["n"], spec["lam"]
        problem, estimated = population.problem, population.kind != "exact"
        name, effort = ("oracle (estimated)", 512) if estimated else ("oracle", 4096)
        bound = self.methods[spec["method"]].bound if spec["options"] else Bound()
        assert bound is not None
        excess, smooth = population.cheap_excess(star), population.continuous
        infimum = oracle_value(problem.free_prior, excess, lam * n, bound, smooth, effort)
        if not math.isfinite(infimum):
            return Output(error="the oracle inequality's infimum could not be computed")
        if problem.prior_mass is not None and bound.family is None:
            stated = bounds.prior_mass_bound(n, lam, *problem.prior_mass) - lam / 8
            if stated < infimum / 1.1 and not estimated:
                return Output(
                    error="prior_mass is false: it gives a bound below the oracle's infimum"
                )
            name, infimum = "prior mass", stated
        found = {m.name: m.bound(infimum, population, lam) for m in self.metrics if m.bound}
        return Output({"name": name, "bounds": {k: v for k, v in found.items() if v is not None}})

    def _fit(self, spec: Spec, star: Tensor, device: str) -> Output:
        population, method, n, lam = self.population, spec["method"], spec["n"], spec["lam"]
        problem, seeds = population.problem, _data_seeds(population.seed, spec)
        data = np.stack([simulate(problem, seed, n) for seed in seeds])
        target = problem.target(data, lam, population.continuous, device)
        seed = derive_seed("fit", population.seed, method, n, lam, spec["start"])
        fits = self.methods[method].fit(target, problem.closed_forms, seed)
        u = fits.free_draws(target.prior)
        check_range_at(problem, data, u[:, :: max(1, u.shape[1] // CHECKED_DRAWS)])
        del data, u
        rng, radius = np.random.default_rng(derive_seed("metrics", seed)), spec.get("radius", 0.0)
        arrays = measure(Subject(population, star, target, fits, lam, radius, rng), self.metrics)

        # A fit that broke down has draws all the same. They must not pass for a measurement.
        broken = ~np.isfinite(arrays["excess_risk"]) | (fits.diagnostics.get("nan_losses", 0) > 0)
        if fits.free_energy is not None:
            broken |= ~np.isfinite(fits.free_energy)
        arrays = {name: np.where(broken, np.nan, values.T).T for name, values in arrays.items()}
        arrays |= {f"diagnostic.{name}": values for name, values in fits.diagnostics.items()}
        return Output({"seed": seed}, arrays | {"converged": fits.converged & ~broken})
