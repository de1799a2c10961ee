"""A study's settings, checked before any work starts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gibbsvi.core.losses.checks import OWN_COLUMN, check_pointwise, is_row_wise
from gibbsvi.core.problem import Family, Problem, simulate
from gibbsvi.core.schedules import Schedule, parse_schedule
from gibbsvi.fitting.fit import check_lam, check_seed
from gibbsvi.fitting.loss_range import check_range_under_prior
from gibbsvi.inference.catalogue import METHODS
from gibbsvi.inference.method import Method
from gibbsvi.runs import InputError, check_choice, check_keys, check_number, derive_seed
from gibbsvi.study.metric_names import METRICS, NEED_LIKELIHOOD, NEED_THETA_STAR

DRAWS = 800
MAX_N, MAX_VALUES = 10**9, 10**9  # the second bounds n * k, the size of one data set
MAX_REPLICATES, MAX_FITS, MAX_CELLS = 10**6, 10**8, 10**5


@dataclass(frozen=True)
class Settings:
    problem: Problem | Family
    continuous: bool
    columns: int  # of a data set
    n: list[int]
    lam: list[Schedule]
    methods: dict[str, Method]  # with their options chosen
    replicates: int
    seed: int
    shown: list[str]  # metrics in the tables; the first leads
    plotted: list[str]
    computed: list[str]
    conjecture: dict[str, float]  # the user's own, by the text of lam
    bound: Callable[[int, float], float] | None  # the user's own
    margin: float
    log_power: float
    loss_scale: float  # C, or 1 for an unbounded loss
    radius: Callable[[int, float], float]  # M * epsilon
    reference_size: int


def _listed(name: str, values: Any, check: Callable[[Any], Any]) -> list[Any]:
    """A list of checked values; a single value stands for a list of one."""
    single = isinstance(values, str) or not isinstance(values, Iterable)
    checked = []
    for value in [values] if single else values:
        checked.append(check(value))
        if len(checked) > 1000:
            raise InputError(f"{name} lists more than 1,000 values")
    labels = [getattr(value, "text", value) for value in checked]
    if not checked:
        raise InputError(f"{name} must list at least one value")
    if len(set(labels)) < len(labels):
        raise InputError(f"{name} lists {max(labels, key=labels.count)!r} twice")
    return checked


def _examine(problem: Problem, largest: int, seed: int) -> tuple[bool, int]:
    """Try the problem's functions. Returns whether the loss is continuous, and the data's width."""
    name = derive_seed("probe", seed)
    try:
        data, again = simulate(problem, name, 203), simulate(problem, name, 203)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"simulate(rng, 203) failed: {type(error).__name__}: {error}") from error
    if (data != again).any():
        raise InputError("simulate(rng, n) must take all its randomness from rng")
    if largest * data.shape[1] > MAX_VALUES:
        raise InputError(
            f"a data set of {largest:,} x {data.shape[1]} values is past the limit of 10^9"
        )
    if problem.excess_risk is not None:
        check_pointwise("excess_risk(theta)", problem.excess_risk, problem.free_prior)
        at_star = (
            0 if problem.theta_star is None else float(problem.excess_risk(problem.theta_star))
        )
        if not abs(at_star) <= 1e-6:
            raise InputError(f"excess_risk(theta_star) must be 0, not {at_star:.4g}")
    if problem.renyi is not None:
        check_pointwise("renyi(theta, alpha)", problem.renyi, problem.free_prior, 0.5)
    continuous = problem.check_loss(data)
    bounded = problem.loss_range is not None or problem.renyi is not None
    if (bounded or problem.excess_risk is None) and not is_row_wise(
        problem.loss, problem.free_prior, data
    ):
        raise InputError(
            "a study's bounds and its estimate of the risk need a loss of each row alone, and "
            f"this one depends on where the row stands: {OWN_COLUMN}"
        )
    check_range_under_prior(problem, data)
    return continuous, data.shape[1]


def _methods(
    problem: Problem | Family, names: Any, options: Any, continuous: bool
) -> dict[str, Method]:
    if isinstance(problem, Family):
        if options:
            raise InputError(
                f"{problem.name} is solved in closed form, so it has no method_options"
            )
        what = f"method for {problem.name}:"
        listed = _listed("methods", names, lambda name: check_choice(what, name, problem.methods))
        return {name: replace(METHODS["exact"], name=name) for name in listed}
    listed = _listed("methods", names, lambda name: check_choice("method", name, METHODS))
    given = check_keys("method_options", options or {}, listed)
    methods = {name: METHODS[name].choose(given.get(name, {}), DRAWS) for name in listed}
    for method in methods.values():
        method.check(problem, continuous)
    return methods


def _metrics(
    problem: Problem | Family, asked: Any, methods: Iterable[str], lams: list[float]
) -> tuple[list[str], list[str]]:
    """The metrics to show, and those to compute: all that cost nothing more, so none is redone."""
    free = usual = ["excess_risk"]
    if isinstance(problem, Problem):
        likelihood = NEED_LIKELIHOOD if problem.renyi else ()
        free = [*usual, *NEED_THETA_STAR, *likelihood, "variance"]
        # A theta* that was searched for may be one of many, and distances to it then mean nothing.
        distances = () if problem.theta_star is None else ("squared_distance", "coverage")
        usual = [*usual, *distances, *likelihood]
    if asked is None:
        return usual, sorted(free)

    shown = _listed("metrics", asked, lambda name: check_choice("metric", name, METRICS))
    for name in shown:
        if isinstance(problem, Family):
            if name not in free:
                raise InputError(f"{problem.name} has only the metric excess_risk, not {name}")
        elif name in NEED_LIKELIHOOD and problem.renyi is None:
            raise InputError(
                f"{name} needs a likelihood: give the Problem `renyi`, or use excess_risk"
            )
        elif name == "renyi" and min(lams) >= 1:
            raise InputError("renyi has order lam, so it needs lam < 1: use hellinger")
        elif name == "kl_to_posterior" and not any(METHODS[m].variational for m in methods):
            raise InputError("kl_to_posterior measures a variational fit: add one, such as vi-full")
        elif name == "objective" and not any(METHODS[m].has_free_energy for m in methods):
            raise InputError("objective needs log Z or a variational fit: use smc or vi-full")
    return shown, sorted({*free, *shown})


def _conjectures(conjecture: Any, lam: list[Schedule]) -> dict[str, float]:
    if conjecture is None:
        return {}
    if isinstance(conjecture, Mapping):
        given = check_keys(
            "conjecture", {str(k): v for k, v in conjecture.items()}, [s.text for s in lam]
        )
    elif callable(conjecture):
        if any(schedule.power is None for schedule in lam):
            raise InputError("a conjecture that is a function of a needs every lam to be c * n^-a")
        given = {schedule.text: conjecture(schedule.power) for schedule in lam}
    else:
        given = dict.fromkeys((schedule.text for schedule in lam), conjecture)
    return {text: check_number("conjecture", v, low=-100, high=100) for text, v in given.items()}


def _of_n_and_lam(name: str, value: Any) -> Callable[[int, float], float]:
    """A function of (n, lam), from one or from a schedule in n."""
    if isinstance(value, str | int | float):
        schedule = parse_schedule(value)
        return lambda n, lam: schedule(n)
    if not callable(value):
        raise InputError(f"{name} must be a schedule such as '2/n', or a function of (n, lam)")
    return lambda n, lam: check_number(f"{name} at n = {n}", value(n, lam), low=0, low_open=True)


def check_settings(problem: Any, given: Mapping[str, Any]) -> Settings:
    """`given` holds the arguments of `rate_study` by name."""
    if not isinstance(problem, Problem | Family):
        raise InputError(f"problem must be a gibbsvi.Problem, not {type(problem).__name__}")
    n = sorted(
        _listed("n", given["n"], lambda v: check_number("n", v, low=2, high=MAX_N, integer=True))
    )
    lam = _listed("lam", given["lam"], parse_schedule)
    replicates = check_number(
        "replicates", given["replicates"], low=1, high=MAX_REPLICATES, integer=True
    )
    seed = check_seed(given["seed"])
    continuous, columns = (
        _examine(problem, n[-1], seed) if isinstance(problem, Problem) else (False, 0)
    )
    methods = _methods(problem, given["methods"], given["method_options"], continuous)
    cells = len(n) * len(lam) * len(methods)
    if cells > MAX_CELLS or cells * replicates > MAX_FITS:
        raise InputError(
            f"{cells:,} cells of {replicates:,} fits are past the limits "
            "of 10^5 cells and 10^8 fits"
        )
    lams = [check_lam(schedule, size) for schedule in lam for size in n]
    shown, computed = _metrics(problem, given["metrics"], methods, lams)
    multiple = check_number("M", given["M"], low=0, low_open=True)
    scale = getattr(problem, "loss_range", None) or 1.0
    epsilon = given["epsilon"]
    if epsilon is None:
        epsilon = lambda n, lam: lam * scale**2 + 1 / (lam * n)  # noqa: E731
    rate = _of_n_and_lam("epsilon", epsilon)
    size = check_number(
        "reference_size", given["reference_size"], low=1000, high=10**8, integer=True
    )
    return Settings(
        problem=problem,
        continuous=continuous,
        columns=columns,
        n=n,
        lam=lam,
        methods=methods,
        replicates=replicates,
        seed=seed,
        shown=shown,
        plotted=shown if given["metrics"] is not None else shown[:1],
        computed=computed,
        conjecture=_conjectures(given["conjecture"], lam),
        bound=None if given["bound"] is None else _of_n_and_lam("bound", given["bound"]),
        margin=check_number("margin", given["margin"], low=0, high=1, low_open=True),
        log_power=check_number("log_power", given["log_power"], low=-10, high=10),
        loss_scale=scale,
        radius=lambda n, lam: multiple * rate(n, lam),
        reference_size=size,
    )
