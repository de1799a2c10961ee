"""Bounds on the risk averaged over a posterior Q.

Each holds with probability 1 - delta over n independent examples, for all Q at once. `empirical`
is the mean loss on the examples averaged over Q, and `kl` is KL(Q || prior), for a prior chosen
without those examples.
"""

import math

from gibbsvi.bounds.arithmetic import (
    bounded_range,
    log_inverse,
    positive,
    sample_size,
    sum_up,
    within,
)
from gibbsvi.bounds.divergences import kl_inverse


def kl_budget(complexity: float, n: int, delta: float) -> float:
    """(complexity + log(2 sqrt(n) / delta)) / n, rounded upward.

    2 sqrt(n) bounds E exp(n kl(empirical || risk)): Maurer, "A note on the PAC-Bayesian theorem".
    """
    n = sample_size(n)
    return sum_up(complexity, math.log(2 * math.sqrt(n)), log_inverse(delta)) / n


def kl_bound(empirical: float, kl: float, n: int, delta: float) -> float:
    """The largest R with kl(empirical || R) <= (kl + log(2 sqrt(n) / delta)) / n."""
    budget = kl_budget(within("kl", kl, 0), n, delta)
    return kl_inverse(within("empirical", empirical, 0, 1), budget)


def mcallester(empirical: float, kl: float, n: int, delta: float) -> float:
    """empirical + sqrt(B), with B = (kl + log(2 sqrt(n) / delta)) / (2n). It can exceed 1."""
    half_budget = kl_budget(within("kl", kl, 0), n, delta) / 2
    return sum_up(within("empirical", empirical, 0, 1), math.sqrt(half_budget))


def quadratic(empirical: float, kl: float, n: int, delta: float) -> float:
    """(sqrt(empirical + B) + sqrt(B))^2, with B as in `mcallester`. It can exceed 1.

    Perez-Ortiz et al., "Tighter risk certificates for neural networks".
    """
    half_budget = kl_budget(within("kl", kl, 0), n, delta) / 2
    root = math.sqrt(within("empirical", empirical, 0, 1) + half_budget) + math.sqrt(half_budget)
    return sum_up(root * root)


def averaged(estimate: float, kl: float, n: int, delta: float, draws: int | None = None) -> float:
    """`kl_bound` when the empirical risk is itself a Monte-Carlo estimate.

    `estimate` is the mean of `draws` independent losses whose expectations average to the
    empirical risk: by default n, one fresh draw from Q for each example. Half of delta goes to
    Hoeffding's inequality, kl(estimate || empirical) <= log(2/delta) / draws, the rest to kl_bound.
    """
    draws = sample_size(n) if draws is None else sample_size(draws, "draws")
    budget = sum_up(math.log(2), log_inverse(delta)) / draws
    empirical = kl_inverse(within("estimate", estimate, 0, 1), budget)
    return kl_bound(empirical, kl, n, delta / 2)


def catoni(
    empirical: float,
    kl: float,
    n: int,
    lam: float,
    loss_range: float | None = 1.0,
    delta: float | None = None,
) -> float:
    """empirical + (kl + log(1/delta)) / (lam n) + lam loss_range^2 / 8, in the loss's own units.

    `lam` multiplies the sum of the losses and is fixed before the data are seen. The losses lie
    in any interval of length `loss_range`. Without `delta` the log term is dropped, and the bound
    holds only in expectation over data sets: it is no certificate for one sample.
    """
    width, lam = bounded_range(loss_range), positive("lam", lam)
    if not math.isfinite(empirical):
        raise ValueError(f"empirical must be finite, not {empirical!r}")
    complexity = within("kl", kl, 0) + (0.0 if delta is None else log_inverse(delta))
    return sum_up(float(empirical), complexity / (lam * sample_size(n)), lam * width * width / 8)
