"""The excess risk of a Gibbs or variational posterior under Bernstein's condition.

Catoni's bound pays lam C^2 / 8 for the noise of every loss. But where

    E (loss(theta) - loss(theta*))^2 <= K excess(theta)^(1/kappa),

good parameters have little noise against theta*, and the price is c excess^(1/kappa), with
c = K lam g(lam C) and g(x) = (e^x - 1 - x) / x^2. The proof may also use another prior than the
fit did: exp(-gamma excess) * prior, which is already near theta*. That is localisation, and it
removes the log n. (After Theorems 4.3 and 4.7 of Alquier, "User-friendly introduction to PAC-Bayes
bounds".)
"""

import math

from gibbsvi.bounds.arithmetic import MARGIN, bounded_range, positive, sample_size, within


def bernstein_price(lam: float, K: float, loss_range: float | None = 1.0) -> float:
    """c = K lam g(lam C), rounded upward."""
    x = positive("lam", lam) * bounded_range(loss_range)
    if x > 700:
        return math.inf
    g = 0.5 + x / 6 + x * x / 23 if x < 0.05 else (math.expm1(x) - x) / (x * x)
    return positive("K", K) * lam * g * (1 + MARGIN)


def bernstein_excess(
    n: int,
    lam: float,
    complexity: float,
    K: float,
    kappa: float,
    gamma: float = 0.0,
    loss_range: float | None = 1.0,
) -> float:
    """Expected excess risk: the largest root E, with beta = lam n, of

        (beta - gamma) E - beta c E^(1/kappa) = complexity.

    With Z(t) the prior mean of exp(-t excess), a Gibbs posterior's complexity is
    log Z(gamma) - log Z(beta). For VI, the infimum over its family of beta E_q excess +
    KL(q || prior) replaces -log Z(beta). The result is infinite where there is no root, as for
    kappa = 1 and gamma >= beta (1 - c).
    """
    price, beta = bernstein_price(lam, K, loss_range), lam * sample_size(n)
    power = 1 / within("kappa", kappa, 1)
    slope = (1 - within("gamma", gamma, 0, beta) / beta) - MARGIN
    level = within("complexity", complexity, 0) / beta * (1 + MARGIN)
    if slope <= (price if power == 1 else 0):
        return math.inf
    if power == 1:
        return level / (slope - price) * (1 + MARGIN)

    def is_above(excess: float) -> bool:  # the left side is convex, and 0 at 0
        return slope * excess > price * excess**power + level

    high = max(level, 1e-300)
    while not is_above(high):
        if math.isinf(high := 16 * high):
            return high
    low = high / 16
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return high
