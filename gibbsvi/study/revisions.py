"""Which stored results were computed by code that has been corrected since.

A record's spec names the revision of the code behind it, so a correction gives it a new key: it is
computed again, and the old record stays. Revision 1 is left unsaid.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from gibbsvi.core.problem import Family, Problem
from gibbsvi.inference.catalogue import METHODS
from gibbsvi.problems.catalogue import PROBLEMS, builtin
from gibbsvi.runs import Store

BOUND_REVISION = 2
MINIMISER_REVISION = 2
_NAMES = {"bound": "the oracle bound", "minimiser": "the search for θ*"}


def revision(spec: Mapping[str, Any], problem: Problem | Family | None) -> int:
    """The revision of today's code for a task. None stands for a problem that is not built in."""
    if spec["task"] == "minimiser":
        return MINIMISER_REVISION
    if isinstance(problem, Family) or spec["method"] not in METHODS:
        return 1
    method = METHODS[spec["method"]]
    if problem and method.is_closed(problem.closed_forms):
        return 1
    return method.revision if spec["task"] == "fit" else BOUND_REVISION


def corrected_since(store: Store) -> list[str]:
    """The methods and other tasks that this study's plan asks for in an earlier revision."""
    source, plan = dict(store.identity["problem"]), store.plan
    name = source.pop("name", None)
    options = {key: math.inf if value == "inf" else value for key, value in source.items()}
    problem = builtin(name, **options) if name in PROBLEMS else None
    specs = [cell[task] for task in ("fit", "bound") for cell in plan["cells"]]
    names = [
        _NAMES.get(spec["task"]) or spec["method"]
        for spec in filter(None, [*specs, plan["minimiser"]])
        if spec.get("revision", 1) < revision(spec, problem)
    ]
    return list(dict.fromkeys(names))


def outdated_notice(names: list[str]) -> str:
    return (
        f"These results were stored before a correction to gibbsvi ({', '.join(names)}), and may "
        "be wrong. Run the study again in this folder to recompute them."
    )


def recomputed_notice(names: list[str]) -> str:
    return (
        f"What this folder stored before a correction to gibbsvi ({', '.join(names)}) is "
        "recomputed under the new revision. The old records are kept, but not used."
    )
