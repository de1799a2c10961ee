"""Which stored results were computed by code that has been corrected since.

A record's spec names the revision of the code behind it, so a correction gives it a new key: it is
computed again, and the old record stays. Revision 1 is left unsaid. A method or a metric from
outside the package needs no revision: a digest of its code is in the spec.
"""

import math
from collections.abc import Iterable

from gibbsvi.core.estimators import ClosedForms
from gibbsvi.core.problem import Problem
from gibbsvi.evaluation.catalogue import BUILT_IN as OUR_METRICS
from gibbsvi.evaluation.catalogue import METRICS
from gibbsvi.evaluation.metric import Metric
from gibbsvi.inference.catalogue import BUILT_IN as OUR_METHODS
from gibbsvi.inference.catalogue import METHODS
from gibbsvi.problems.catalogue import PROBLEMS, builtin
from gibbsvi.runs import Store, code_digest
from gibbsvi.study.records import Spec, planned_specs

BOUND_REVISION = 2
MINIMISER_REVISION = 2
_NAMES = {"bound": "the oracle bound", "minimiser": "the search for θ*"}


def _revisions(spec: Spec, forms: ClosedForms) -> dict[str, int]:
    """Of today's code for a task, by their keys in a spec. What is not registered has none."""
    found = {"revision": MINIMISER_REVISION} if spec["task"] == "minimiser" else {}
    method = METHODS.get(spec.get("method", ""))
    if method and not method.is_closed(forms):  # closed forms have needed no correction
        found["revision"] = method.revision if spec["task"] == "fit" else BOUND_REVISION
    metrics = [METRICS[name] for name in spec.get("metrics", ()) if name in METRICS]
    return found | {f"revision of {metric.name}": metric.revision for metric in metrics}


def with_revisions(spec: Spec, problem: Problem) -> Spec:
    found = _revisions(spec, problem.closed_forms)
    if problem.theta_star is None and spec["task"] != "minimiser":
        found["minimiser_revision"] = MINIMISER_REVISION
    return spec | {key: number for key, number in found.items() if number > 1}


def outside_digests(methods: Iterable[str], metrics: Iterable[Metric]) -> dict[str, str]:
    """Of those that are not built in, by their keys in a spec."""
    own = {f"method {name}": METHODS[name] for name in methods if METHODS[name] not in OUR_METHODS}
    measures = {f"metric {m.name}": m for m in metrics if m not in OUR_METRICS}
    return {key: code_digest(each) for key, each in (own | measures).items()}


def corrected_since(store: Store) -> list[str]:
    """The methods, metrics and other tasks that a study's plan asks for in an earlier revision."""
    source = dict(store.identity["problem"])
    name, forms = source.pop("name", None), ClosedForms()
    if name in PROBLEMS:
        problem = builtin(name, **{k: math.inf if v == "inf" else v for k, v in source.items()})
        if not isinstance(problem, Problem):  # it is solved, by none of our methods
            return []
        forms = problem.closed_forms
    names = [
        key.partition(" of ")[2] or _NAMES.get(spec["task"]) or spec["method"]
        for spec in planned_specs(store.plan)
        for key, number in _revisions(spec, forms).items()
        if spec.get(key, 1) < number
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
