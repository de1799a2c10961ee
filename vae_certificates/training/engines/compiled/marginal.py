"""`objectives.marginal_rate` and its gradient, by matrix products."""

import math

import numpy as np


def marginal_slopes(
    z: np.ndarray, mean: np.ndarray, log_sd: np.ndarray, images: int
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """The mean rate of a batch, and the derivatives of its sum in z, mean and log_sd, each (B, L).

    The square (z_i - mean_j)^2 is multiplied out, which needs float64 when the sds are small.
    """
    z, mean, log_sd = (array.astype(np.float64) for array in (z, mean, log_sd))
    batch, precision = len(z), np.exp(-2 * log_sd)
    pulled = mean * precision
    log_q = z @ pulled.T - (z * z) @ precision.T / 2 - (mean * pulled / 2 + log_sd).sum(1)  # (i, j)
    log_q += math.log((images - 1) / (images * (batch - 1)))
    log_q[np.diag_indices(batch)] += math.log((batch - 1) / (images - 1))
    top = log_q.max(1, keepdims=True)
    shares = np.exp(np.maximum(log_q - top, -80))  # below that, products would be denormal
    total = shares.sum(1, keepdims=True)
    shares /= total
    value = float(np.mean(top + np.log(total)) + (z * z).sum() / (2 * batch))

    count, first, second = shares.sum(0)[:, None], shares.T @ z, shares.T @ (z * z)
    through_z = z - z * (shares @ precision) + shares @ pulled
    d_mean = (first - count * mean) * precision
    d_log_sd = (second - 2 * mean * first + count * mean * mean) * precision - count
    return value, through_z, d_mean, d_log_sd
