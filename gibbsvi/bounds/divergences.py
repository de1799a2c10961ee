"""The binary kl divergence, its upper inverse, and the KL divergence between Gaussians."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gibbsvi.bounds.arithmetic import MARGIN, within

# Below this, products inside binary_kl underflow and lose their relative accuracy.
_SMALLEST_BUDGET = 1e-290


def binary_kl(q: float, p: float) -> float:
    """kl(q || p) = q log(q/p) + (1 - q) log((1 - q)/(1 - p)).

    The two terms of that formula cancel when p is near q. Adding p - q to one and taking it from
    the other makes both non-negative, which keeps the relative error to a few roundings.
    """
    q, p = within("q", q, 0, 1), within("p", p, 0, 1)
    return _outcome_term(q, p, p - q) + _outcome_term(1 - q, 1 - p, q - p)


def _outcome_term(a: float, b: float, difference: float) -> float:
    """a log(a/b) + b - a, where `difference` is b - a."""
    if a == 0:
        return b
    if b == 0:
        return math.inf
    x = difference / a
    if abs(x) < 0.25:  # x - log(1 + x) by its series
        series = 0.0
        for power in range(30, 1, -1):
            series = 1 / power - x * series
        return difference * x * series
    ratio = b / a
    log_ratio = math.log(ratio) if 1e-300 < ratio < 1e300 else math.log(b) - math.log(a)
    return difference - a * log_ratio


def kl_inverse(q: float, c: float) -> float:
    """The largest p with kl(q || p) <= c, rounded upward: never below the true value.

    A budget c <= 0 gives q. (A single draw's log-ratio, and so its budget, can be negative.)
    """
    q, c = within("q", q, 0, 1), within("c", c)
    if c <= 0:
        return q
    budget = max(c, _SMALLEST_BUDGET) * (1 + MARGIN)
    low, high = q, 1.0  # `high` only ever moves to points that are provably outside the ball
    while low < (middle := (low + high) / 2) < high:
        if binary_kl(q, middle) > budget:
            high = middle
        else:
            low = middle
    return high


def gaussian_kl(
    mean: ArrayLike, cov: ArrayLike, prior_mean: ArrayLike, prior_cov: ArrayLike
) -> float:
    """KL(N(mean, cov) || N(prior_mean, prior_cov)).

    A covariance is a matrix, a vector of variances or one variance for all coordinates.
    `prior_mean` may be one number for all coordinates.
    """
    centre = np.atleast_1d(_finite("mean", mean))
    prior_centre = _finite("prior_mean", prior_mean)
    if centre.ndim != 1 or prior_centre.shape not in ((), centre.shape):
        raise ValueError(
            f"the means must be vectors of one length, not {centre.shape} and {prior_centre.shape}"
        )
    shift = centre - prior_centre
    root = _covariance_root("cov", cov, shift.size)
    prior_root = _covariance_root("prior_cov", prior_cov, shift.size)
    if root.ndim == prior_root.ndim == 1:
        scales, shift, shear = root / prior_root, shift / prior_root, 0.0
    else:
        root, prior_root = (np.diag(r) if r.ndim == 1 else r for r in (root, prior_root))
        whitened = np.linalg.solve(prior_root, root)
        scales, shift = np.diag(whitened), np.linalg.solve(prior_root, shift)
        shear = float(np.sum(np.tril(whitened, -1) ** 2))
    log_ratios = 2 * np.log(scales)
    return float(np.sum(np.expm1(log_ratios) - log_ratios) + shear + shift @ shift) / 2


def _finite(name: str, values: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or an infinite value")
    return array


def _covariance_root(name: str, cov: ArrayLike, size: int) -> NDArray[np.floating]:
    """Standard deviations for a diagonal covariance, else the Cholesky factor."""
    array = _finite(name, cov)
    if array.shape in ((), (size,)):
        if (array <= 0).any():
            raise ValueError(f"the variances in {name} must be positive")
        return np.sqrt(np.broadcast_to(array, (size,)))
    if array.shape != (size, size):
        raise ValueError(f"{name} has shape {array.shape}, but the mean has {size} coordinates")
    if np.abs(array - array.T).max() > 1e-6 * np.abs(array).max():
        raise ValueError(f"{name} is not symmetric")
    try:
        return np.linalg.cholesky(array)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} is not positive definite") from None
