"""From a case to what is stored about a study: its identity, and its plan of cells.

The plan spells out the spec of every record that it wants, so a report needs no problem and no
code of the user's. A spec holds values only, never a place in the grid.
"""

from dataclasses import fields
from itertools import product
from typing import Any

from gibbsvi.core.schedules import Schedule
from gibbsvi.evaluation.metric import Heading
from gibbsvi.inference.method import Method
from gibbsvi.runs import digest
from gibbsvi.study.cases import Case
from gibbsvi.study.records import PLAN_FORMAT, planned_specs


def _cell(case: Case, method: Method, schedule: Schedule, n: int) -> dict[str, Any]:
    settings, lam = case.settings, schedule(n)
    fit = {"task": "fit", "method": method.name, "options": method.chosen, "n": n, "lam": lam}
    fit["metrics"] = sorted(metric.name for metric in case.computed)
    if any(metric.needs_radius or metric.is_tail for metric in case.computed):
        fit["radius"] = settings.radius(n, lam, case.loss_scale)
    return {
        "lam": schedule.text,
        "fit": case.fit_spec(method, fit),
        "bound": case.bound_spec(method, {"task": "bound", "n": n, "lam": lam}),
        "own_bound": settings.own_bound(n, lam) if settings.own_bound else None,
    }


def _conjectures(case: Case) -> list[dict[str, Any]]:
    settings, rows = case.settings, []
    for method, lam, metric in product(case.methods.values(), settings.schedules, case.shown):
        value = None
        if lam.power is not None and not lam.log_power:
            value = case.exponent(method, metric, lam.power)
        if metric is case.shown[0]:
            value = settings.conjectures.get(lam.text, value)
        if value is not None:
            key = {"method": method.name, "lam": lam.text, "metric": metric.name}
            rows.append({**key, "value": value})
    return rows


def identity_and_plan(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """What would make every stored record wrong if it changed, and what is wanted."""
    settings, shown = case.settings, [metric.name for metric in case.shown]
    source, imports = case.identity()
    grid = product(case.methods.values(), settings.schedules, settings.n)
    plan = {
        "format": PLAN_FORMAT,
        "name": case.problem.name,
        "replicates": settings.replicates,
        "metrics": shown,
        "headings": [{f.name: getattr(m, f.name) for f in fields(Heading)} for m in case.shown],
        "plotted": shown if settings.metrics else shown[:1],
        "margin": settings.margin,
        "log_power": settings.log_power,
        "loss_scale": case.loss_scale,
        "notices": case.notices(),
        "minimiser": case.minimiser,
        "conjectures": _conjectures(case),
        "cells": [_cell(case, *place) for place in grid],
        "imports": imports,
    }
    for spec in planned_specs(plan) if imports else ():
        spec["imports"] = digest(imports)
    return {"problem": dict(source), "seed": settings.seed}, plan
