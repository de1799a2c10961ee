"""A schedule of steps that also fits the time that is left.

A stochastic method is of use only near the end of its schedule, when its steps have shrunk or its
warm-up is over. Cut off early, it would return its noisiest iterate. So its place in the schedule
is the share of the steps taken or the share of the time spent, whichever is larger.
"""

import math
from collections.abc import Iterator

from gibbsvi.core.clock import Clock


def paced(clock: Clock, steps: int, stage: str, share: float = 1.0) -> Iterator[int]:
    """Each step's place, from 1 to `steps`, within a `share` of the time that is left.

    Places rise by one unless time runs short.
    """
    left = clock.left
    for step in range(1, steps + 1):
        spent = (1 - clock.left / left) / share if 0 < left < math.inf else 0.0
        if clock.is_up() or spent > 1:
            return
        place = max(step, min(int(spent * steps), steps - 1))
        clock.at(stage, place / steps)
        yield place
