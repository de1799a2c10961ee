"""Run a rate study, from Python arguments or from a file."""

from __future__ import annotations

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gibbsvi.core.problem import Family, Problem
from gibbsvi.core.target import resolve_device
from gibbsvi.evaluation.population import Population
from gibbsvi.problems.catalogue import builtin
from gibbsvi.runs import Execution, InputError, Store, digest, enough_memory, run_tasks, say
from gibbsvi.study.files import read_study
from gibbsvi.study.plan import identity_and_plan
from gibbsvi.study.records import KIND, PLAN_FORMAT, all_specs
from gibbsvi.study.report import Study, collect
from gibbsvi.study.revisions import corrected_since, recomputed_notice
from gibbsvi.study.settings import Settings, check_settings
from gibbsvi.study.tasks import FamilyWork, ProblemWork, as_task, stored_star

Folder = str | os.PathLike[str]
NOT_OPTIONAL = {"problem", "n", "out", "execution"}  # as keys of a study file
SMALLER = "Lower n, draws or reference_size, or use a machine with more memory."
OfN = str | float | Callable[[int, float], float]


def _compute(settings: Settings, store: Store, execution: Execution, title: str) -> None:
    """Bring a store up to date. Tasks use one thread each, so no number depends on the executor."""
    plan = store.plan
    work: FamilyWork | ProblemWork
    if isinstance(settings.problem, Family):
        work = FamilyWork(settings.problem, settings.methods, settings.seed)
    else:
        population = Population(
            settings.problem, settings.continuous, settings.reference_size, settings.seed
        )
        work = ProblemWork(population, settings.methods, settings.seed, settings.problem.theta_star)
        if plan["minimiser"]:
            run_tasks(
                [as_task(work, plan["minimiser"])], store, execution, title="Finding θ*", threads=1
            )
            record = store.get(plan["minimiser"])
            if record is None or record.status != "done":
                return
            work = replace(work, star=stored_star(record.values))
    tasks = [as_task(work, spec) for spec in all_specs(plan) if spec["task"] != "minimiser"]
    run_tasks(tasks, store, execution, title=title, threads=1)


def _carry_on(folder: Folder, identity: dict[str, Any], plan: dict[str, Any]) -> Store:
    """The store for this plan, which remembers what corrections have made it compute again."""
    try:
        earlier = Store.open(folder, KIND)
    except InputError:  # new, damaged or another kind of run: Store.create tells these apart
        return Store.create(folder, KIND, identity, plan)
    if digest(earlier.identity) != digest(identity):
        return Store.create(folder, KIND, identity, plan)
    then, now = earlier.plan.get("imports", plan["imports"]), plan["imports"]
    changed = sorted(name for name in then | now if then.get(name) != now.get(name))
    if changed and earlier.status(all_specs(earlier.plan)).done:
        raise InputError(
            f"{earlier.folder} holds results from other code: your problem imports "
            f"{', '.join(changed[:6])}, which has changed. Choose another folder, "
            "or delete this one."
        )
    corrected = corrected_since(earlier)
    names = list(dict.fromkeys([*earlier.plan.get("recomputed", []), *corrected]))
    store = Store.create(folder, KIND, identity, plan | {"recomputed": names})
    if corrected:
        say(recomputed_notice(corrected))
    return store


@enough_memory(SMALLER)
def run_parts(
    name: str, parts: Mapping[str, Settings], out: Folder | None, execution: Execution | None
) -> Study:
    """Compute and report a study. A lone study is one part, named ""."""
    execution = execution or Execution()
    if execution.executor == "local":
        resolve_device(execution.device)
    if execution.device == "auto":
        execution = replace(execution, device="cpu")
    plans = {part: identity_and_plan(settings) for part, settings in parts.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = scratch if out is None else out
        if "" in parts:
            top = _carry_on(folder, *plans[""])
            stores = {"": top}
        else:
            plan = {"format": PLAN_FORMAT, "name": name, "parts": list(parts)}
            top = Store.create(folder, KIND, {"parts": True}, plan)
            stores = {part: _carry_on(top.folder / part, *plans[part]) for part in parts}
        for part, settings in parts.items():
            _compute(settings, stores[part], execution, f"Fitting {part}".strip())
        study = collect(top, write=out is not None)
    return replace(study, folder=None) if out is None else study


def _warned(study: Study) -> Study:
    for text in study.warnings:
        warnings.warn(text, stacklevel=3)
    return study


def rate_study(
    problem: Problem | Family | str,
    n: Sequence[int],
    lam: Sequence[str | float] | str | float = "n^-0.5",
    methods: Sequence[str] | str = "smc",
    replicates: int = 100,
    seed: int = 0,
    out: Folder | None = None,
    *,
    metrics: Sequence[str] | None = None,
    method_options: Mapping[str, Mapping[str, Any]] | None = None,
    conjecture: float | Mapping[str, float] | Callable[[float], float] | None = None,
    bound: OfN | None = None,
    margin: float = 0.05,
    log_power: float = 0.0,
    epsilon: OfN | None = None,
    M: float = 2.0,
    reference_size: int = 200_000,
    execution: Execution | None = None,
) -> Study:
    """Fit every method at every (n, lam) on the same simulated data sets, and judge the rates.

    Args:
        problem: a Problem with a `simulate`, or a built-in one, as an object or by name.
        lam: schedules such as "n^-0.5", or numbers.
        out: the result folder. Running again resumes or extends it. None keeps no files.
        metrics: those to report. The first is the one that `conjecture` and `bound` are about.
        method_options: by method, such as {"smc": {"draws": 2000}}.
        conjecture: the exponent: a number, one for each lam, or a function of a in lam = n^-a.
        bound: a claimed bound to test in place of the theory's: a schedule or a function (n, lam).
        margin: how far an exponent may be from a conjecture that it matches.
        log_power: fit exponents to mean / log(n)^log_power.
        epsilon, M: mass_outside is the mass with excess risk above M * epsilon. By default
            epsilon is lam C^2 + 1 / (lam n).
        reference_size: rows on which the risk is estimated, where the problem does not give it.
        execution: workers, cluster and device.
    """
    given = dict(locals())
    with enough_memory(SMALLER):
        settings = check_settings(builtin(problem) if isinstance(problem, str) else problem, given)
    return _warned(run_parts(settings.problem.name, {"": settings}, out, execution))


@enough_memory(SMALLER)
def read_settings(source: Folder) -> tuple[str, dict[str, Settings]]:
    """The name of a preset or file, and the checked settings of each of its parts."""
    parameters = dict(inspect.signature(rate_study).parameters)
    defaults = {name: parameters[name].default for name in parameters.keys() - NOT_OPTIONAL}
    name, parts = read_study(source, sorted(defaults))
    return name, {
        part: check_settings(own["problem"], defaults | own) for part, own in parts.items()
    }


def run_study(source: Folder, out: Folder, *, execution: Execution | None = None) -> Study:
    """Run a preset or a TOML file, as `gibbsvi study` does."""
    return _warned(run_parts(*read_settings(source), out, execution))
