"""Gradient algorithms whose steps, step size and batch are powers of n, solved in closed form.

The problem is the Gaussian location, with theta* = 1 and the prior N(0, 1), where both algorithms
start. The posterior has precision A = 1 + beta. A step closes the share eta of the distance to it,
so Langevin's step size is h = eta / A. Each algorithm is then a linear recursion: what is left of
the start falls as (1 - eta)^k, and each step adds its own noise.

A minibatch of B rows leaves a variance of about eta / 2B in theta, whatever n is. So the
posterior's rate needs B / eta to grow as beta does. Langevin also needs eta * k to grow as log n.
"""

import math

import numpy as np

from gibbsvi.problems.common import SolvedProblem

FIRST_ETA, STEPS = 0.5, 4


def excess_after(method: str, n: int, lam: float, steps: int, eta: float, rows: int) -> float:
    """The mean excess risk of the last iterate. Fewer `rows` than n are drawn with replacement."""
    beta, log_kept = lam * n, math.log1p(-eta)
    precision, gone = 1 + beta, -math.expm1(steps * log_kept)
    heard = math.expm1(2 * steps * log_kept) / math.expm1(2 * log_kept)  # of the steps' noises
    noise = 0.0 if rows >= n else heard * eta**2 * (1 - 1 / n) / rows
    if method == "langevin":
        gain, variance = beta / precision, (1 - gone) ** 2 + 2 * eta / precision * heard
    else:  # a natural-gradient step is linear in the precision, and in the mean times it
        variance = 1 / (1 + gone * beta)
        gain = beta * variance
    return ((1 - gain * gone) ** 2 + (gain * gone) ** 2 / n + gain**2 * noise + variance) / 2


def gradient_budget(steps: float = 0.0, step: float = 0.0, batch: float = 1.0) -> SolvedProblem:
    """Gaussian location: 4 n^steps log n steps of relative size n^-step / 2, on n^batch rows."""

    def excess(method: str, n: int, lam: float, rng: np.random.Generator) -> float:
        if method == "exact":
            return (lam * lam * n + 2 + lam * n) / (1 + lam * n) ** 2 / 2
        count = math.ceil(STEPS * n**steps * math.log(n))
        return excess_after(method, n, lam, count, FIRST_ETA * n**-step, round(n**batch))

    def exponent(method: str, a: float) -> float | None:
        posterior = min(max(1 - a, 0), 1)
        if method == "exact":
            return posterior
        if steps < step:  # VI averages its batches meanwhile, at a rate with a log in it
            return 0.0 if method == "langevin" else None
        return min(posterior, batch + step)

    return SolvedProblem("gradient-budget", ("exact", "langevin", "vi-natural"), excess, exponent)
