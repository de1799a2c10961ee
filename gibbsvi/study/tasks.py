"""The work of a study: estimate theta*, compute each bound, and fit each block of replicates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gibbsvi import bounds
from gibbsvi.core.problem import Family, simulate
from gibbsvi.core.target import resolve_device
from gibbsvi.evaluation.metrics import Subject, measure
from gibbsvi.evaluation.oracle import oracle_value
from gibbsvi.evaluation.population import Population
from gibbsvi.fitting.loss_range import check_range_at
from gibbsvi.inference.method import Bound, Method
from gibbsvi.runs import Output, Task, TaskContext, derive_seed

OVERHEAD = 30_000  # costs are rough running times, in rows of one VI fit
CHECKED_DRAWS = 2  # of each fit, at which every row is held to the loss's range


def _data_seeds(seed: int, spec: Mapping[str, Any]) -> list[int]:
    """A data set is named by its size and number alone, so every method and lam sees the same."""
    return [derive_seed("data", seed, spec["n"], spec["start"] + i) for i in range(spec["size"])]


@dataclass(frozen=True)
class FamilyWork:
    family: Family
    methods: Mapping[str, Method]
    seed: int

    def bound(self, context: TaskContext) -> Output:
        assert self.family.bound is not None
        value = self.family.bound(context.spec["n"], context.spec["lam"])
        return Output({"name": "prior mass", "bounds": {"excess_risk": value}})

    def fit(self, context: TaskContext) -> Output:
        spec = context.spec
        seeds = _data_seeds(self.seed, spec)[: None if self.family.random else 1]
        values = [
            self.family.excess(spec["method"], spec["n"], spec["lam"], np.random.default_rng(seed))
            for seed in seeds
        ]
        excess = np.resize(values, spec["size"])
        arrays = {"excess_risk": excess, "excess_risk.error": np.zeros_like(excess)}
        return Output(arrays=arrays | {"converged": np.isfinite(excess)})


@dataclass(frozen=True)
class ProblemWork:
    population: Population
    methods: Mapping[str, Method]
    seed: int
    star: Tensor | None

    def minimiser(self, context: TaskContext) -> Output:
        star, error = self.population.minimise()
        return Output({"theta_star": star.tolist(), "error": error})

    def bound(self, context: TaskContext) -> Output:
        """Bounds by metric. All rest on the oracle inequality's infimum, or on a bound for it."""
        population, spec = self.population, context.spec
        problem, n, lam = population.problem, spec["n"], spec["lam"]
        estimated = population.kind != "exact"
        name, excess = (
            "oracle (estimated)" if estimated else "oracle",
            population.cheap_excess(self.star),
        )
        bound = (
            self.methods[spec["method"]].minimises(spec["options"]) if spec["options"] else Bound()
        )
        assert bound is not None
        effort = 512 if estimated else 4096
        infimum = oracle_value(
            problem.free_prior,
            excess,
            lam * n,
            bound,
            population.continuous,
            effort,
        )
        if not math.isfinite(infimum):
            return Output(error="the oracle inequality's infimum could not be computed")
        if problem.prior_mass is not None and spec["method"] == "exact":
            stated = bounds.prior_mass_bound(n, lam, *problem.prior_mass) - lam / 8
            if stated < infimum / 1.1 and not estimated:
                return Output(
                    error="prior_mass is false: it gives a bound below the oracle's infimum"
                )
            name, infimum = "prior mass", stated
        # The objective all but attains the infimum, so an estimate of that cannot judge it.
        found = {} if estimated else {"objective": infimum}
        if problem.loss_range is not None:
            found["excess_risk"] = infimum + lam * problem.loss_range**2 / 8
        if problem.renyi is not None and lam < 1:
            found["renyi"] = infimum * lam / (1 - lam)
        return Output({"name": name, "bounds": found})

    def fit(self, context: TaskContext) -> Output:
        spec, problem = context.spec, self.population.problem
        method, n, lam = spec["method"], spec["n"], spec["lam"]
        data = np.stack([simulate(problem, seed, n) for seed in _data_seeds(self.seed, spec)])
        device = resolve_device(context.device)
        target = problem.target(data, lam, self.population.continuous, device)
        seed = derive_seed("fit", self.seed, method, n, lam, spec["start"])
        fits = self.methods[method].fit(target, problem.closed_forms, seed)
        u = fits.free_draws(target.prior)
        check_range_at(problem, data, u[:, :: max(1, u.shape[1] // CHECKED_DRAWS)])
        del data, u
        subject = Subject(self.population, self.star, target, fits, lam, spec.get("radius"))
        rng = np.random.default_rng(derive_seed("metrics", seed))
        arrays = measure(subject, spec["metrics"], rng)

        # A fit that broke down has draws all the same. They must not pass for a measurement.
        broken = ~np.isfinite(arrays["excess_risk"]) | (fits.diagnostics.get("nan_losses", 0) > 0)
        if fits.free_energy is not None:
            broken |= ~np.isfinite(fits.free_energy)
        arrays = {name: np.where(broken, np.nan, values.T).T for name, values in arrays.items()}
        arrays |= {f"diagnostic.{name}": values for name, values in fits.diagnostics.items()}
        return Output({"seed": seed}, arrays | {"converged": fits.converged & ~broken})


def as_task(work: FamilyWork | ProblemWork, spec: Mapping[str, Any]) -> Task:
    if spec["task"] == "minimiser":
        assert isinstance(work, ProblemWork)
        return Task(spec, "the risk's minimiser", work.minimiser)
    where = f"n = {spec['n']}, lam = {spec['lam']:.4g}"
    if spec["task"] == "bound":
        return Task(spec, f"bound at {where}", work.bound, cost=2 * OVERHEAD)
    last = spec["start"] + spec["size"] - 1
    label = f"{spec['method']} at {where}, replicates {spec['start']}-{last}"
    cost = OVERHEAD + work.methods[spec["method"]].cost * spec["size"] * (spec["n"] + 500)
    return Task(spec, label, work.fit, cost)


def stored_star(values: Mapping[str, Any]) -> Tensor:
    return torch.tensor(values["theta_star"], dtype=torch.float64)
