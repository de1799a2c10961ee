"""L-BFGS on many independent problems at once.

Each pass evaluates one trial point for every unfinished problem. A problem whose trial fails
shortens its step while the others move on, so no line search holds up the batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MEMORY = 8
Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""(points (b, d), which problems (b,)) -> values (b,), gradients (b, d)."""


@dataclass(frozen=True)
class Minimum:
    x: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    inverse_curvature: np.ndarray  # along the last step


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("bd,bd->b", a, b)


def _direction(g: np.ndarray, s: np.ndarray, y: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The two-loop recursion. Pairs are stored newest first, scaled so that s.y = 1."""
    q, weights = g.copy(), []
    for step, change in zip(s, y, strict=True):
        weights.append(_dot(step, q))
        q -= weights[-1][:, None] * change
    q *= scale[:, None]
    for step, change, weight in zip(s[::-1], y[::-1], weights[::-1], strict=True):
        q += (weight - _dot(change, q))[:, None] * step
    return -q


def minimise(
    objective: Objective,
    start: np.ndarray,
    *,
    passes: int,
    tolerance: float = 0.0,
    decrement: float = 0.0,
    stop: Callable[[], bool] = lambda: False,
) -> Minimum:
    """Descend until no slope exceeds `tolerance`, or a full step promises less than `decrement`.

    The first step assumes unit curvature and moves no coordinate by more than 1.
    That limit doubles whenever a step at the limit succeeds. `stop` is asked before each pass.
    """
    x = start.copy()
    count, size = x.shape
    value, gradient = objective(x, np.arange(count))
    s, y = np.zeros((2, MEMORY, count, size))
    scale, length, radius = np.ones((3, count))
    learnt = np.zeros(count, int)
    active = np.isfinite(value)

    for done in range(passes):
        active &= (np.abs(gradient).max(1) > tolerance) & (length > 1e-9)
        rows = np.flatnonzero(active)
        used = min(done, MEMORY)
        direction = _direction(gradient[rows], s[:used, rows], y[:used, rows], scale[rows])
        promising = (-_dot(gradient[rows], direction) > decrement) | (learnt[rows] < 2)
        active[rows[~promising]] = False
        rows, direction = rows[promising], direction[promising]
        if not len(rows) or stop():
            break
        overshoot = np.abs(direction).max(1) / radius[rows]
        step = direction * (length[rows] / np.maximum(overshoot, 1))[:, None]
        new_value, new_gradient = objective(x[rows] + step, rows)

        with np.errstate(all="ignore"):
            slope, new_slope = _dot(gradient[rows], step), _dot(new_gradient, step)
            rise = new_value - value[rows]
            # Close to a minimum the values drown in rounding, and the slopes decide.
            flat = (np.abs(rise) <= 1e-13 * np.abs(value[rows])) & (new_slope < -0.9 * slope)
            good = ((rise <= 1e-4 * slope) | flat) & np.isfinite(new_value + new_slope)
            parabola = np.nan_to_num(slope / (2 * (slope - rise)))
        length[rows[~good]] *= np.clip(parabola[~good], 0.1, 0.5)

        rows, step, limited = rows[good], step[good], overshoot[good] > 1
        change = new_gradient[good] - gradient[rows]
        x[rows] += step
        value[rows], gradient[rows] = new_value[good], new_gradient[good]
        radius[rows[limited & (length[rows] == 1)]] *= 2
        length[rows] = 1

        curvature = _dot(step, change)
        convex = curvature > 1e-10 * np.abs(slope[good])
        # Where the function curves downward, old pairs mislead: forget them and stride out.
        concave = rows[~convex]
        s[:, concave], y[:, concave], learnt[concave] = 0, 0, 0
        scale[concave] *= 4
        rows, root = rows[convex], np.sqrt(curvature[convex])[:, None]
        s[1:, rows], y[1:, rows] = s[:-1, rows], y[:-1, rows]
        s[0, rows], y[0, rows] = step[convex] / root, change[convex] / root
        scale[rows] = 1 / _dot(y[0, rows], y[0, rows])
        learnt[rows] += 1
    return Minimum(x, value, gradient, scale)
