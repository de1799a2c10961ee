"""A study's settings: each is declared here once, for `rate_study` and for study files alike."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gibbsvi.core.schedules import Schedule, parse_schedule
from gibbsvi.evaluation.catalogue import METRICS
from gibbsvi.fitting.fit import check_lam, check_seed
from gibbsvi.runs import Execution, InputError, check_choice, check_keys, check_number

MAX_N, MAX_REPLICATES, MAX_FITS, MAX_CELLS = 10**9, 10**6, 10**8, 10**5
Folder = str | os.PathLike[str]
OfN = str | float | Callable[[int, float], float]


@dataclass
class Settings:
    """The settings are checked before any work starts.

    Args:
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

    n: Sequence[int]
    lam: Sequence[str | float] | str | float = "n^-0.5"
    methods: Sequence[str] | str = "smc"
    replicates: int = 100
    seed: int = 0
    out: Folder | None = None
    _: KW_ONLY
    metrics: Sequence[str] | None = None
    method_options: Mapping[str, Mapping[str, Any]] | None = None
    conjecture: float | Mapping[str, float] | Callable[[float], float] | None = None
    bound: OfN | None = None
    margin: float = 0.05
    log_power: float = 0.0
    epsilon: OfN | None = None
    M: float = 2.0
    reference_size: int = 200_000
    execution: Execution | None = None

    def __post_init__(self) -> None:
        self.n = sorted(_listed("n", self.n, lambda n: _count("n", n, 2, MAX_N)))
        self.schedules: list[Schedule] = _listed("lam", self.lam, parse_schedule)
        self.lams = [check_lam(schedule, n) for schedule in self.schedules for n in self.n]
        self.replicates = _count("replicates", self.replicates, 1, MAX_REPLICATES)
        self.seed = check_seed(self.seed)
        names = self.metrics
        if names is not None:
            self.metrics = _listed("metrics", names, lambda v: check_choice("metric", v, METRICS))
        self.conjectures = _conjectures(self.conjecture, self.schedules)
        self.own_bound = None if self.bound is None else _of_n_and_lam("bound", self.bound)
        self.margin = check_number("margin", self.margin, low=0, high=1, low_open=True)
        self.log_power = check_number("log_power", self.log_power, low=-10, high=10)
        self._epsilon = None if self.epsilon is None else _of_n_and_lam("epsilon", self.epsilon)
        self.M = check_number("M", self.M, low=0, low_open=True)
        self.reference_size = _count("reference_size", self.reference_size, 1000, 10**8)

    def method_names(self, what: str, offered: Iterable[str]) -> list[str]:
        """The methods asked for, among those that a problem offers."""
        names = _listed("methods", self.methods, lambda name: check_choice(what, name, offered))
        cells = len(self.lams) * len(names)
        if cells > MAX_CELLS or cells * self.replicates > MAX_FITS:
            raise InputError(
                f"{cells:,} cells of {self.replicates:,} fits are past the limits "
                "of 10^5 cells and 10^8 fits"
            )
        return names

    def radius(self, n: int, lam: float, loss_scale: float) -> float:
        usual = lam * loss_scale**2 + 1 / (lam * n)
        return self.M * (self._epsilon(n, lam) if self._epsilon else usual)


def _count(name: str, value: Any, low: int, high: int) -> int:
    return check_number(name, value, low=low, high=high, integer=True)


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
