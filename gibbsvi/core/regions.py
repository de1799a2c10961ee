"""A posterior's joint credible region: the ellipsoid of its own shape that holds 95% of it.

The centre and shape are the draws' mean and covariance. The size is not taken from a Gaussian, but
from the draws' own distances, so the region has its mass whatever the posterior's form.
"""

import torch
from torch import Tensor

CREDIBLE = 0.95
FLATTEST = 1e-12  # a variance, of standardised draws: theta may lie in a plane, as a simplex does


def reach(draws: Tensor, point: Tensor) -> Tensor:
    """A point's squared distance from the centre, in radii: (r, m, p), (..., p) -> (r,).

    It is at most 1 inside the region, and NaN where the draws are too few or not finite. A draw
    has helped to shape the ellipsoid and the point has not, so each draw is measured by the rest.
    """
    count, m, p = draws.shape
    if m < 2 * p + 2:
        return draws.new_full((count,), torch.nan)
    sound = draws.isfinite().flatten(1).all(1)
    draws = draws.where(sound[:, None, None], 0.0)
    sd, mean = torch.std_mean(draws, 1, correction=0, keepdim=True)
    z = (torch.cat([draws, point.expand(count, p)[:, None]], 1) - mean) / sd.clamp(min=1e-100)
    variances, axes = torch.linalg.eigh(z[:, :m].mT @ z[:, :m] / m)
    squares = ((z @ axes).square() / variances.clamp(min=FLATTEST)[:, None]).sum(2)
    # A further draw falls below that of rank k with probability k / (m + 1).
    own = squares[:, :m].kthvalue(min(m, round(CREDIBLE * (m + 1))), 1).values
    radius = m * own / (m - 1 - own).clamp(min=1e-9)
    return (squares[:, m] / radius.clamp(min=1e-100)).where(sound, torch.nan)
