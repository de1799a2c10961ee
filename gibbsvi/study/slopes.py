"""Exponents of a mean that falls with n, with bootstrap intervals over replicates.

The exponent is minus the least-squares slope of log mean on log n. Data sets of different sizes are
independent, so each size is resampled on its own. An interval is the estimate plus or minus the
bootstrap standard error times Student's t, with Satterthwaite's degrees of freedom. Percentile
intervals cover too rarely with few replicates.

Along a swept parameter the same random numbers make every value's data sets, so there whole
replicates are resampled.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

RESAMPLES = 1000
LEVEL = 0.95


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


NOTHING = Interval(math.nan, math.nan, math.nan)


def _log_mean_variance(sample: np.ndarray) -> float:
    """The bootstrap variance of the log of the mean; infinite if the mean may not be positive."""
    size, rng = len(sample), np.random.default_rng(0)
    if size < 2:
        return math.nan
    batch = max(1, 2**22 // size)
    means = np.concatenate(
        [
            sample[rng.integers(size, size=(min(batch, RESAMPLES - done), size))].mean(1)
            for done in range(0, RESAMPLES, batch)
        ]
    )
    return float(np.log(means).var(ddof=1)) * size / (size - 1) if means.min() > 0 else math.inf


def slope_weights(x: np.ndarray) -> np.ndarray:
    """w such that w @ y is minus the least-squares slope of y on x."""
    return -(x - x.mean()) / np.square(x - x.mean()).sum()


class LogLog:
    """The means of samples at increasing n, each divided by log(n)^log_power."""

    def __init__(
        self, n: Sequence[int], samples: Sequence[np.ndarray], log_power: float = 0
    ) -> None:
        self.x = np.log(np.array(n, float))
        means = np.array([sample.mean() if len(sample) else math.nan for sample in samples])
        self.defined = len(n) > 1 and bool(((means > 0) & (means < math.inf)).all())
        if self.defined:
            self.y = np.log(means) - log_power * np.log(self.x)
            self.variance = np.array([_log_mean_variance(sample) for sample in samples])
            self.freedom = np.array([max(len(sample) - 1, 1) for sample in samples])

    def with_more(self, factor: float) -> "LogLog":
        """The same means, as precise as this many times the replicates would make them."""
        sharper = copy.copy(self)
        if self.defined:
            sharper.variance, sharper.freedom = self.variance / factor, self.freedom * factor
        return sharper

    def _contrast(self, weights: np.ndarray) -> Interval:
        used = np.abs(weights) > 1e-12
        value, parts = float(weights @ self.y), weights[used] ** 2 * self.variance[used]
        half = math.sqrt(parts.sum()) if parts.sum() != 0 else 0.0
        if 1e-12 < half < math.inf:
            freedom = parts.sum() ** 2 / (parts**2 / self.freedom[used]).sum()
            half *= float(special.stdtrit(freedom, (1 + LEVEL) / 2))
        return Interval(value, value - half, value + half)

    def _weights(self, part: slice) -> np.ndarray:
        weights = np.zeros(len(self.x))
        weights[part] = slope_weights(self.x[part])
        return weights

    def exponent(self, part: slice = slice(None)) -> Interval:
        return self._contrast(self._weights(part)) if self.defined else NOTHING

    def local(self, index: int) -> Interval:
        """The exponent between a size and the one before it."""
        return self.exponent(slice(index - 1, index + 1)) if index else NOTHING

    def late(self) -> Interval:
        """The exponent over the larger half of the sizes."""
        return self.exponent(slice((len(self.x) - 1) // 2, None))

    def drift(self) -> Interval:
        """The exponent over the larger half of the sizes, less that over the smaller half."""
        if not self.defined or len(self.x) < 3:
            return NOTHING
        count = len(self.x)
        late, early = slice((count - 1) // 2, None), slice(count // 2 + 1)
        return self._contrast(self._weights(late) - self._weights(early))


class Paired(LogLog):
    """Means along a swept parameter. `samples` has a column for each replicate, NaN where lost."""

    def __init__(self, values: Sequence[float], samples: np.ndarray) -> None:
        self.x, kept = np.log(np.array(values, float)), ~np.isnan(samples)
        samples, size = np.where(kept, samples, 0.0), samples.shape[1]
        rng, even = np.random.default_rng(0), np.full(size, 1 / size)
        with np.errstate(all="ignore"):
            self.y = np.log(samples.sum(1) / kept.sum(1))
            counts = (rng.multinomial(size, even) for _ in range(RESAMPLES))
            self.resampled = np.log([samples @ times / (kept @ times) for times in counts])
        self.defined, self.size = len(values) > 1 and bool(np.isfinite(self.y).all()), size

    def _contrast(self, weights: np.ndarray) -> Interval:
        value, half = float(weights @ self.y), math.nan if self.size < 2 else math.inf
        if self.size > 1 and np.isfinite(self.resampled).all():
            variance = (self.resampled @ weights).var(ddof=1) * self.size / (self.size - 1)
            half = math.sqrt(variance) * float(special.stdtrit(self.size - 1, (1 + LEVEL) / 2))
        return Interval(value, value - half, value + half)
