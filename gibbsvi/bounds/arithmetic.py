"""Argument checks and upward rounding, shared by all the bounds."""

import math
from decimal import ROUND_CEILING, Context, Decimal

import numpy as np
from numpy.typing import ArrayLike, NDArray

# 128 units in the last place: several times the error of any short formula in this package.
MARGIN = 2.0**-45


def sum_up(*terms: float) -> float:
    """A float at or above the exact sum, when each term may be a few roundings off."""
    return math.fsum(terms) + MARGIN * math.fsum(abs(term) for term in terms)


def format_up(value: float, decimals: int = 2) -> str:
    """Print an upper bound: the last digit is rounded upward, so the text is a bound too."""
    value = within("value", value)
    if math.isinf(value):
        return str(value)
    digits = Context(prec=310 + decimals, rounding=ROUND_CEILING)
    return f"{digits.quantize(Decimal(repr(value)), Decimal(1).scaleb(-decimals)):f}"


def within(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float in [low, high]. NaN lies in no interval."""
    number = float(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be a number in [{low:g}, {high:g}], not {number!r}")
    return number


def positive(name: str, value: float) -> float:
    number = float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {number!r}")
    return number


def bounded_range(loss_range: float | None) -> float:
    if loss_range is None or loss_range == math.inf:
        raise ValueError(
            "this bound needs a bounded loss: clip the loss and give its loss_range, "
            "or use the tempered posterior's bound for a log-likelihood"
        )
    return positive("loss_range", loss_range)


def sample_size(n: float, name: str = "n") -> int:
    if isinstance(n, bool) or not (1 <= n < math.inf and n == int(n)):
        raise ValueError(f"{name} must be a whole number of at least 1, not {n!r}")
    return int(n)


def log_inverse(delta: float) -> float:
    """log(1/delta), for a failure probability strictly between 0 and 1."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1, not {delta!r}")
    return -math.log(delta)


def unit_losses(losses: ArrayLike) -> NDArray[np.float64]:
    values = np.asarray(losses, dtype=np.float64)
    if values.ndim != 1 or values.size == 0:
        raise ValueError(f"losses must be a non-empty vector, not of shape {values.shape}")
    outside = np.flatnonzero(~((values >= 0) & (values <= 1)))
    if outside.size:
        raise ValueError(
            f"losses must lie in [0, 1], but loss {outside[0]} is {values[outside[0]]}"
        )
    return values
