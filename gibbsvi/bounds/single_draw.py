"""Bounds on the risk of one hypothesis w, drawn once from the posterior Q.

One lemma gives them (Rivasplata et al., "PAC-Bayes analysis beyond the usual bounds"). If
E F(S, w) <= xi over samples S for each fixed w, then with probability 1 - delta over S and w,

    log F(S, w) <= log_ratio + log(xi / delta),    log_ratio = log dQ/dprior (w).

The log-ratio can be negative. It is 0 for a hypothesis chosen without the sample, which makes
each of these a hold-out bound.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gibbsvi.bounds.arithmetic import (
    MARGIN,
    log_inverse,
    sample_size,
    sum_up,
    unit_losses,
    within,
)
from gibbsvi.bounds.divergences import kl_inverse
from gibbsvi.bounds.on_average import kl_budget


def _log_ratio(value: float) -> float:
    if value == -math.inf:
        raise ValueError("log_ratio is -inf, which no draw from the posterior can give")
    return within("log_ratio", value)


def kl_single_draw(empirical: float, log_ratio: float, n: int, delta: float) -> float:
    """The largest R with kl(empirical || R) <= (log_ratio + log(2 sqrt(n) / delta)) / n.

    Theorem 3.2 of Cherief-Abdellatif et al., "On PAC-Bayesian reconstruction guarantees for VAEs",
    with the arguments of kl in the order of its appendix.
    """
    budget = kl_budget(_log_ratio(log_ratio), n, delta)
    return kl_inverse(within("empirical", empirical, 0, 1), budget)


def renyi(empirical: float, divergence: float, n: int, delta: float) -> float:
    """The largest R with kl(empirical || R) <= (divergence + log(16 sqrt(n) / delta^3)) / n.

    `divergence` is the Renyi divergence of order 2 from Q to the prior, which does not depend on
    the draw: |mean - prior mean|^2 / sigma^2 for Gaussians of one sigma, twice their KL.
    Viallard et al., "A general framework for the derandomization of PAC-Bayesian bounds".
    """
    n = sample_size(n)
    terms = within("divergence", divergence, 0), math.log(16 * math.sqrt(n)), 3 * log_inverse(delta)
    return kl_inverse(within("empirical", empirical, 0, 1), sum_up(*terms) / n)


def product(losses: ArrayLike, log_ratio: float, delta: float) -> float:
    """1 - exp(mean log(1 - loss) - (log_ratio + log(1/delta)) / n).

    F = prod(1 - loss) / (1 - R)^n has mean 1. The bound is nearly ideal when every loss is far
    below 1, and it is 1 as soon as one loss is 1.
    """
    values = unit_losses(losses)
    terms = _log_ratio(log_ratio), log_inverse(delta)
    if values.max() == 1:
        return 1.0
    exponent = sum_up(-float(np.log1p(-values).sum()), *terms) / values.size
    return min(sum_up(-math.expm1(-max(exponent, 0.0))), 1.0)


def betting(losses: ArrayLike, log_ratio: float, delta: float) -> float:
    """The largest R with max over b of sum log(1 + b (R - loss)) <= log_ratio + log(xi / delta).

    The stake b ranges over [-1/R, 1/(1 - R)], and xi = sqrt(pi) Gamma(n + 1) / Gamma(n + 1/2) is
    the price of choosing it afterwards. The bound adapts to the losses' variance, whatever their
    size. Jang et al., "Tighter PAC-Bayes bounds through coin-betting".
    """
    values = unit_losses(losses)
    # xi is the product of 2k / (2k - 1); a difference of log-gammas would cancel at large n.
    log_xi = float(np.log1p(1 / np.arange(1, 2 * values.size, 2)).sum())
    budget = sum_up(_log_ratio(log_ratio), log_xi, log_inverse(delta))
    low, high = min(sum_up(float(values.mean())), 1.0), 1.0
    if budget <= 0:
        return low
    while low < (middle := (low + high) / 2) < high:  # `high` is always a rejected risk, or 1
        if _best_log_wealth((middle - values) / (1 - middle)) > budget:
            high = middle
        else:
            low = middle
    return high


def _best_log_wealth(gains: NDArray[np.float64]) -> float:
    """max over t in [0, 1] of sum log(1 + t gain), rounded downward; gains are at least -1.

    Any stake t gives a valid lower value, so an inexact search can only loosen the bound.
    """
    from scipy.optimize import brentq  # slow to import, and only this bound needs it

    def slope(stake: float) -> float:
        return float(np.sum(gains / (1 + stake * gains)))

    top = 1.0 if gains.min() > -1 else 1 - 1e-12
    if slope(0.0) <= 0:
        return 0.0
    stake = top if slope(top) >= 0 else brentq(slope, 0.0, top, xtol=1e-300, rtol=1e-9, disp=False)
    logs = np.log1p(stake * gains)
    sensitivity = np.abs(stake * gains / (1 + stake * gains))  # to rounding in the gains
    return float(logs.sum() - MARGIN * (np.abs(logs).sum() + sensitivity.sum()))
