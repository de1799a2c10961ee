"""Finite sets of hypotheses, at the gap that is worst for each n and lam.

theta* has the constant loss 1/2 and half of the prior's mass. M decoys share the rest, with
independent Bernoulli(1/2 + gap) losses. The excess risk is the gap times the posterior mass of the
decoys, and its supremum over the gap is taken anew for each (n, lam). A gap fixed in advance, at
n^-1/2 say, would dictate the exponent.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import optimize, special, stats

from gibbsvi.problems.common import SolvedProblem

PILOT_REPLICATES = 200


def _supremum(excess: Callable[[float], float], precision: float) -> tuple[float, float]:
    """The worst gap and its excess risk: a scan on the log scale, then a bounded search."""
    grid = np.linspace(math.log(1e-6), math.log(0.5), 40)
    best = int(np.argmax([excess(math.exp(point)) for point in grid]))
    found = optimize.minimize_scalar(
        lambda point: -excess(math.exp(point)),
        bounds=(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]),
        options={"xatol": precision},
    )
    return math.exp(found.x), -found.fun


def _error_counts(n: int, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of errors that a decoy can make, out to 13 sds, and their probabilities."""
    centre, reach = n * (0.5 + gap), 13 * math.sqrt(n) / 2
    errors = np.arange(max(0, int(centre - reach)), min(n, int(centre + reach)) + 1)
    chances = stats.binom.pmf(errors, n, min(0.5 + gap, 1.0))
    return errors, chances / chances.sum()


def _expected_excess(decoys: float, n: int, lam: float, gap: float) -> float:
    """The exact mean over data sets, for one decoy or infinitely many."""
    if decoys == 1:
        errors, chances = _error_counts(n, gap)
        return gap * float(chances @ special.expit(lam * (n / 2 - errors)))
    log_moment = math.log(0.5 - gap + (0.5 + gap) * math.exp(-lam) + 1e-300)
    return gap * float(special.expit(n * (lam / 2 + log_moment)))


def _simulated_excess(
    decoys: int, n: int, lam: float, gap: float, rng: np.random.Generator, size: int
) -> np.ndarray:
    """The excess risk on `size` data sets, from the count of decoys at each empirical loss."""
    errors, chances = _error_counts(n, gap)
    counts = rng.multinomial(decoys, chances, size)
    with np.errstate(divide="ignore"):
        log_odds = special.logsumexp(np.log(counts / decoys) + lam * (n / 2 - errors), axis=1)
    return gap * special.expit(log_odds)


@lru_cache(maxsize=1024)
def _worst_case(decoys: float, n: int, lam: float) -> tuple[float, float]:
    """For finitely many decoys the gap is chosen on pilot data, apart from the study's own."""
    if decoys in (1, math.inf):
        return _supremum(lambda gap: _expected_excess(decoys, n, lam, gap), 1e-9)

    def pilot(gap: float) -> float:
        rng = np.random.default_rng(0)
        return float(_simulated_excess(int(decoys), n, lam, gap, rng, PILOT_REPLICATES).mean())

    return _supremum(pilot, 2e-3)


def decoys(M: float = math.inf) -> SolvedProblem:
    """M decoys against one good hypothesis, at the worst gap: the bound's U-shape in lam."""

    def excess(method: str, n: int, lam: float, rng: np.random.Generator) -> float:
        gap, mean = _worst_case(M, n, lam)
        if M in (1, math.inf):
            return mean
        return float(_simulated_excess(int(M), n, lam, gap, rng, 1)[0])

    def exponent(method: str, a: float) -> float | None:
        if a < 0.5 and 1 < M < math.inf:
            return None  # a while n lam^2 < log M, and 1/2 beyond
        return max(0, min(1 - a, a if math.isinf(M) else 0.5))

    def bound(n: int, lam: float) -> float:
        return lam / 8 + math.log(2) / (lam * n)

    return SolvedProblem("decoys", ("exact",), excess, exponent, bound, random=1 < M < math.inf)


def two_hypotheses() -> SolvedProblem:
    """Two hypotheses at the worst gap: the minimax rate n^-1/2."""
    return decoys(1)
