"""One posterior on one data set."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gibbsvi.core.problem import Problem, as_data, simulate
from gibbsvi.core.schedules import parse_schedule
from gibbsvi.core.target import resolve_device
from gibbsvi.fitting.certificate import Certificate, Fitted, certify
from gibbsvi.inference.catalogue import method_named
from gibbsvi.inference.numerics.flags import reasons
from gibbsvi.problems.common import SolvedProblem
from gibbsvi.runs import InputError, check_number, derive_seed, enough_memory
from gibbsvi.tabular.repeats import repeats_notice

DRAWS = 4000
MAX_BETA = 1e12  # beyond it, rounding in beta * risk reaches a thousandth of a nat


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted posterior.

    Attributes:
        draws: equally weighted draws of theta, shape (m, p).
        mean, covariance: of theta; exact for a Gaussian, else those of the draws.
        log_normalizer: log Z, from `exact`, `smc` and PyMC's SMC; else None.
        elbo: -(beta * E_q empirical risk + KL(q || prior)) of a variational fit; else None.
            log Z - elbo is the KL divergence from the fit to the posterior.
        converged: whether the diagnostics are within their limits.
        diagnostics: the method's own, such as ess, r_hat or gradient; and `compiled`, 1 or 0.
        gaussian: the mean and Cholesky factor of a Gaussian fit, in the free coordinates of
            `problem.free_prior`; else None.
        why_not_compiled: why torch evaluated the loss, and no compiled loop; else None.
    """

    method: str
    lam: float
    draws: np.ndarray = field(repr=False)
    mean: np.ndarray
    covariance: np.ndarray = field(repr=False)
    log_normalizer: float | None
    elbo: float | None
    converged: bool
    diagnostics: dict[str, float]
    _source: Fitted = field(repr=False)
    gaussian: tuple[np.ndarray, ...] | None = field(repr=False)
    why_not_compiled: str | None = field(repr=False)

    def to_arviz(self) -> Any:
        """The draws as variable `theta` in four chains, in the installed ArviZ's own container."""
        from gibbsvi.inference.pymc.arviz_adapter import to_arviz

        summary = {"method": self.method, "lam": self.lam, "converged": int(self.converged)}
        return to_arviz(
            {"theta": self._source.posteriors.draws[0].numpy()}, summary | self.diagnostics
        )

    def certificate(self, delta: float = 0.05) -> Certificate:
        """A bound on the posterior's mean risk that holds with probability at least 1 - delta."""
        found = certify(self._source, self.lam, delta)
        # fit_table has seen to its copies, and a table problem's rows are drawn with replacement.
        of_a_table = "loss" in (self._source.problem.closed_forms.source or {})
        if not of_a_table and (notice := repeats_notice(self._source.data)):
            warnings.warn(notice, stacklevel=2)
        if not self.converged and found.bound == "catoni":
            warnings.warn(
                "the fit has not converged: this certifies the posterior, not the fit's draws",
                stacklevel=2,
            )
        return found


def check_lam(lam: Any, n: int) -> float:
    """The value at n of a number or a schedule."""
    value = parse_schedule(lam)(n)
    if value * n > MAX_BETA:
        raise InputError(f"lam * n = {value * n:.3g} is past the limit of {MAX_BETA:.0e}")
    return value


def check_seed(seed: Any) -> int:
    return int(check_number("seed", seed, low=0, high=2**64, integer=True))


def _check_layout(problem: Problem, rows: np.ndarray) -> None:
    """A built-in problem's closed forms are true only of rows laid out like its own."""
    if problem.closed_forms.source is None or problem.simulate is None:
        return
    own = simulate(problem, 0, 64)
    if rows.shape[1] != own.shape[1]:
        raise InputError(
            f"{problem.name} needs {own.shape[1]} columns of data, not {rows.shape[1]}"
        )
    odd = rows[np.abs(rows[:, -1]) != 1, -1]
    if len(odd) and (np.abs(own[:, -1]) == 1).all():
        raise InputError(
            f"{problem.name} needs labels -1 and +1 in the last column, not {odd[0]:g}"
        )


def _number(values: np.ndarray | None, sign: int = 1) -> float | None:
    return None if values is None or math.isnan(values[0]) else sign * float(values[0])


def fit(
    problem: Problem,
    data: Any,
    lam: float | str = 1.0,
    method: str = "smc",
    seed: int = 0,
    *,
    device: str = "cpu",
    **options: Any,
) -> Fit:
    """Fit the posterior proportional to exp(-lam * sum of losses) * prior.

    Args:
        data: an array of shape (n, k).
        lam: a number, or a schedule in n such as "n^-0.5".
        method: one of those that `gibbsvi list` shows.
        device: where the losses are evaluated.
        options: `draws` (4000), and the method's own `starts`, `ess`, `family` or `order`.

    A fit that has not converged is returned as it is, with a warning.
    """
    if isinstance(problem, SolvedProblem):
        raise InputError(f"{problem.name} changes with n and has no data: use it in rate_study")
    if not isinstance(problem, Problem):
        raise InputError(f"problem must be a gibbsvi.Problem, not {type(problem).__name__}")
    chosen, rows = method_named(method).choose(options, DRAWS), as_data(data).copy()
    value, seed = check_lam(lam, len(rows)), check_seed(seed)
    _check_layout(problem, rows)
    continuous = problem.check_loss(rows)
    chosen.check(problem, continuous)

    with enough_memory("Ask for fewer draws, or use fewer rows or a lighter method."):
        target = problem.target(rows[None], value, continuous, resolve_device(device))
        found = chosen.fit(target, problem.closed_forms, derive_seed("fit", seed))
    draws = found.draws[0].flatten(0, 1).numpy().copy()
    mean, covariance = draws.mean(0), np.atleast_2d(np.cov(draws.T))
    gaussian = found.gaussian and tuple(np.array(part[0].numpy()) for part in found.gaussian)
    if gaussian and problem.free_prior.is_identity:
        mean, covariance = gaussian[0], gaussian[1] @ gaussian[1].T
    diagnostics = {name: float(values[0]) for name, values in found.diagnostics.items()}
    if not found.converged[0]:
        said = " ".join([f"{chosen.name} has not converged: {diagnostics}", *reasons(diagnostics)])
        warnings.warn(said, stacklevel=2)
    return Fit(
        method=chosen.name,
        lam=value,
        draws=draws,
        mean=mean,
        covariance=covariance,
        log_normalizer=_number(found.log_normalizer),
        elbo=_number(found.variational_energy, -1),
        converged=bool(found.converged[0]),
        diagnostics=diagnostics,
        _source=Fitted.of(problem, rows, target, chosen, found, seed),
        gaussian=gaussian,
        why_not_compiled=target.why_not_compiled,
    )
