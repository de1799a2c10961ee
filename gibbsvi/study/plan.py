"""From settings to what is stored about a study: its identity, and its plan of cells.

The plan spells out the spec of every record that it wants, so a report needs no problem and no
code of the user's. A spec holds values only, never a place in the grid.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from gibbsvi.core.problem import Family, Problem
from gibbsvi.core.schedules import Schedule
from gibbsvi.inference.catalogue import METHODS
from gibbsvi.runs import digest
from gibbsvi.runs.fingerprint import fingerprint
from gibbsvi.study.records import PLAN_FORMAT
from gibbsvi.study.revisions import MINIMISER_REVISION, revision
from gibbsvi.study.settings import Settings

BLOCK_VALUES = 2**23  # of data or draws, held by one task


def identity_and_plan(settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
    """What would make every stored record wrong if it changed, and what is wanted."""
    problem = settings.problem
    source = problem.source if isinstance(problem, Family) else problem.closed_forms.source
    imports: dict[str, str] = {}
    if source is None:
        names = [f.name for f in dataclasses.fields(problem) if f.init and f.name != "name"]
        parts = {name: getattr(problem, name) for name in names}
        prints = {name: fingerprint(part) for name, part in parts.items() if part is not None}
        source = {name: own for name, (own, _) in prints.items()}
        imports = {name: text for _, found in prints.values() for name, text in found.items()}
    plan = _make_plan(settings) | {"imports": imports}
    _name_the_code(plan, problem)
    return {"problem": dict(source), "seed": settings.seed}, plan


def _name_the_code(plan: dict[str, Any], problem: Problem | Family) -> None:
    """Add to each spec what the identity does not say of the code that its result depends on."""
    specs = [cell[task] for cell in plan["cells"] for task in ("fit", "bound") if cell[task]]
    if plan["minimiser"]:
        for spec in specs:
            spec["minimiser_revision"] = MINIMISER_REVISION
        specs.append(plan["minimiser"])
    for spec in specs:
        if (number := revision(spec, problem)) > 1:
            spec["revision"] = number
        if plan["imports"]:
            spec["imports"] = digest(plan["imports"])


def _truth_spec(settings: Settings) -> dict[str, Any] | None:
    """The task that finds theta*, where the problem does not give it."""
    if isinstance(settings.problem, Family) or settings.problem.theta_star is not None:
        return None
    return {"task": "minimiser", **_reference(settings)}


def _reference(settings: Settings) -> dict[str, int]:
    problem = settings.problem
    if (
        isinstance(problem, Family)
        or problem.excess_risk
        or problem.closed_forms.population is not None
    ):
        return {}
    return {"reference_size": settings.reference_size}


def _block(settings: Settings, method: str, n: int) -> int:
    """The most replicates that one task may fit."""
    if isinstance(settings.problem, Family):
        return 100
    p, options = settings.problem.free_prior.dimension, settings.methods[method].chosen
    values = max(n * settings.columns, 4 * p * max(options["draws"], p))
    most = settings.methods[method].batch
    return next((size for size in (100, 25, 5) if size <= min(most, BLOCK_VALUES / values)), 1)


def _bound_spec(settings: Settings, method: str, n: int, lam: float) -> dict[str, Any] | None:
    problem, options = settings.problem, settings.methods[method].chosen
    spec = {"task": "bound", "n": n, "lam": lam, **_reference(settings)}
    if isinstance(problem, Family):
        return spec if problem.bound else None
    covered = problem.loss_range is not None or (problem.renyi is not None and lam < 1)
    if not covered or not (bound := settings.methods[method].minimises(options)):
        return None
    if bound.family is None:
        return spec | {"method": "exact", "options": {}}
    return spec | {"method": method, "options": {"family": bound.family, **bound.arguments}}


def _cell(settings: Settings, method: str, schedule: Schedule, n: int) -> dict[str, Any]:
    lam = schedule(n)
    fit = {
        "task": "fit",
        "method": method,
        "options": settings.methods[method].chosen,
        "n": n,
        "lam": lam,
    }
    fit |= {
        "metrics": settings.computed,
        "size": _block(settings, method, n),
        **_reference(settings),
    }
    if "mass_outside" in settings.computed:
        fit["radius"] = settings.radius(n, lam)
    return {
        "lam": schedule.text,
        "fit": fit,
        "bound": _bound_spec(settings, method, n, lam),
        "own_bound": settings.bound(n, lam) if settings.bound else None,
    }


def _conjectures(settings: Settings) -> list[dict[str, Any]]:
    problem = settings.problem
    exponent = problem.exponent if isinstance(problem, Family) else problem.closed_forms.exponent
    rows = []
    for method in settings.methods:
        for schedule in settings.lam:
            for metric in settings.shown:
                value = None
                if exponent and schedule.power is not None and not schedule.log_power:
                    value = exponent(
                        method if isinstance(problem, Family) else METHODS[method].shrinkage,
                        metric,
                        schedule.power,
                    )
                if metric == settings.shown[0]:
                    value = settings.conjecture.get(schedule.text, value)
                if value is not None:
                    rows.append(
                        {"method": method, "lam": schedule.text, "metric": metric, "value": value}
                    )
    return rows


def _notices(settings: Settings) -> list[str]:
    problem = settings.problem
    if not isinstance(problem, Problem):
        return []
    notices = list(problem.closed_forms.notices)
    if problem.loss_range is None:
        other = " The Rényi divergence has its own, for λ < 1." if problem.renyi else ""
        notices.append(f"The loss is unbounded, so Catoni's bound does not apply.{other}")
    if not problem.free_prior.is_identity and any(METHODS[m].variational for m in settings.methods):
        notices.append(
            "The prior's support is constrained, so variational fits are Gaussian in a coordinate "
            "that maps the real line onto it."
        )
    if "renyi" in settings.shown and any(lam(n) >= 1 for lam in settings.lam for n in settings.n):
        notices.append("The Rényi divergence has order λ, so it is left out wherever λ ≥ 1.")
    if problem.closed_forms.population is not None:
        notices.append("The table is the population. Risks are relative to the best θ found on it.")
    elif problem.excess_risk is None:
        notices.append(f"The risk is estimated on {settings.reference_size:,} independent rows.")
    return notices


def _make_plan(settings: Settings) -> dict[str, Any]:
    return {
        "format": PLAN_FORMAT,
        "name": settings.problem.name,
        "replicates": settings.replicates,
        "metrics": settings.shown,
        "plotted": settings.plotted,
        "margin": settings.margin,
        "log_power": settings.log_power,
        "loss_scale": settings.loss_scale,
        "notices": _notices(settings),
        "minimiser": _truth_spec(settings),
        "conjectures": _conjectures(settings),
        "cells": [
            _cell(settings, method, schedule, n)
            for method in settings.methods
            for schedule in settings.lam
            for n in settings.n
        ],
    }
