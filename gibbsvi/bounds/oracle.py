"""The excess risk of a Gibbs posterior under the prior-mass condition."""

import math

from gibbsvi.bounds.arithmetic import bounded_range, positive, sample_size, sum_up


def prior_mass_bound(
    n: int, lam: float, c: float, d: float, r0: float | None = None, loss_range: float | None = 1.0
) -> float:
    """Expected excess risk, if the prior gives {excess <= r} mass at least (r/c)^d for r <= r0.

    Restricting the prior to that set in the oracle inequality gives, with beta = lam n,

        r + d log(c/r) / beta + lam loss_range^2 / 8.

    The best radius is r = d/beta, giving d log(c e beta / d) / beta, but the condition covers it
    only when it is at most r0. Otherwise r = r0. By default r0 = c.
    """
    width, lam = bounded_range(loss_range), positive("lam", lam)
    c, d = positive("c", c), positive("d", d)
    r0 = c if r0 is None else positive("r0", r0)
    if r0 > c:
        raise ValueError(f"r0 = {r0:g} exceeds c = {c:g}, which would be a prior mass above 1")
    beta = lam * sample_size(n)
    radius = min(d / beta, r0)
    return sum_up(radius, d * math.log(c / radius) / beta, lam * width * width / 8)
