"""Run a rate study, from Python arguments or from a file."""

import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gibbsvi.core.arguments import takes
from gibbsvi.core.problem import Problem
from gibbsvi.core.target import resolve_device
from gibbsvi.problems.catalogue import builtin
from gibbsvi.problems.common import SolvedProblem
from gibbsvi.runs import Execution, InputError, Store, Task, digest, enough_memory, run_tasks, say
from gibbsvi.study.cases import Case, case_of
from gibbsvi.study.files import read_study
from gibbsvi.study.plan import identity_and_plan
from gibbsvi.study.records import KIND, PLAN_FORMAT, Spec, all_specs
from gibbsvi.study.report import collect
from gibbsvi.study.revisions import corrected_since, recomputed_notice
from gibbsvi.study.settings import Folder, Settings
from gibbsvi.study.summary import Study

OVERHEAD = 30_000  # costs are rough running times, in rows of one VI fit
SMALLER = "Lower n, draws or reference_size, or use a machine with more memory."


def _as_task(case: Case, spec: Spec, run: Callable[..., Any]) -> Task:
    where = f"n = {spec['n']}, lam = {spec['lam']:.4g}"
    if spec["task"] == "bound":
        return Task(spec, f"bound at {where}", run, cost=2 * OVERHEAD)
    last = spec["start"] + spec["size"] - 1
    label = f"{spec['method']} at {where}, replicates {spec['start']}-{last}"
    cost = OVERHEAD + case.methods[spec["method"]].cost * spec["size"] * (spec["n"] + 500)
    return Task(spec, label, run, cost)


def _compute(case: Case, store: Store, execution: Execution, title: str) -> None:
    """Bring a store up to date. Tasks use one thread each, so no number depends on the executor."""
    work, star = case.work(), None
    if search := store.plan["minimiser"]:
        task = Task(search, "the risk's minimiser", partial(work.run, None))
        run_tasks([task], store, execution, title="Finding θ*", threads=1)
        record = store.get(search)
        if record is None or record.status != "done":
            return
        star = record.values["theta_star"]
    run = partial(work.run, star)
    tasks = [_as_task(case, spec, run) for spec in all_specs(store.plan) if spec != search]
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
    name: str, parts: Mapping[str, Case], out: Folder | None, execution: Execution | None
) -> Study:
    """Compute and report a study. A lone study is one part, named ""."""
    execution = execution or Execution()
    if execution.executor == "local":
        resolve_device(execution.device)
    if execution.device == "auto":
        execution = replace(execution, device="cpu")
    plans = {part: identity_and_plan(case) for part, case in parts.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = scratch if out is None else out
        if "" in parts:
            top = _carry_on(folder, *plans[""])
            stores = {"": top}
        else:
            plan = {"format": PLAN_FORMAT, "name": name, "parts": list(parts)}
            top = Store.create(folder, KIND, {"parts": True}, plan)
            stores = {part: _carry_on(top.folder / part, *plans[part]) for part in parts}
        for part, case in parts.items():
            _compute(case, stores[part], execution, f"Fitting {part}".strip())
        study = collect(top, write=out is not None)
    return replace(study, folder=None) if out is None else study


def _warned(study: Study, stacklevel: int) -> Study:
    for text in study.warnings:
        warnings.warn(text, stacklevel=stacklevel)
    return study


@takes(Settings)
def rate_study(problem: Problem | SolvedProblem | str, settings: Settings) -> Study:
    """Fit every method at every (n, lam) on the same simulated data sets, and judge the rates.

    The problem is a Problem with a `simulate`, or a built-in one, as an object or by name.
    """
    with enough_memory(SMALLER):
        case = case_of(builtin(problem) if isinstance(problem, str) else problem, settings)
    return _warned(run_parts(case.problem.name, {"": case}, settings.out, settings.execution), 4)


@enough_memory(SMALLER)
def read_cases(source: Folder) -> tuple[str, dict[str, Case]]:
    """The name of a preset or file, and each of its parts, checked."""
    name, parts = read_study(source)
    return name, {part: case_of(own.pop("problem"), Settings(**own)) for part, own in parts.items()}


def run_study(source: Folder, out: Folder, *, execution: Execution | None = None) -> Study:
    """Run a preset or a TOML file, as `gibbsvi study` does."""
    return _warned(run_parts(*read_cases(source), out, execution), 3)
