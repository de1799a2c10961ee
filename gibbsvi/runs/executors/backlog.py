"""The order and the batches in which units are handed to workers."""

import heapq
import threading
from collections import deque
from collections.abc import Iterable, Sequence

from gibbsvi.runs.tasks import Unit

_BATCH_SECONDS = 0.5  # small units travel in batches of about this length
_MOST_GROWTH = 8.0


class Backlog:
    """Units not handed out yet, dearest first so that no long one is left to the end."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.costs = [unit.cost for unit in units]
        self._queue = deque(sorted(range(len(units)), key=lambda index: -self.costs[index]))
        self._cost = sum(self.costs)
        self._guard = threading.Lock()

    def __len__(self) -> int:
        return len(self._queue)

    def take(self, budget: float, workers: int) -> list[int]:
        """One unit, and more within `budget`. Batches shrink near the end, so that none idles."""
        with self._guard:
            budget = min(budget, self._cost / (2 * workers))
            batch: list[int] = []
            while self._queue and (not batch or self.costs[self._queue[0]] <= budget):
                batch.append(self._queue.popleft())
                budget -= self.costs[batch[-1]]
                self._cost -= self.costs[batch[-1]]
            return batch

    def put_back(self, batch: list[int]) -> None:
        """Make these the next to be taken."""
        with self._guard:
            self._queue.extendleft(reversed(batch))
            self._cost += sum(self.costs[index] for index in batch)

    def next_budget(self, batch: list[int], seconds: float) -> float:
        """The budget for the next batch, given how long this one took."""
        growth = min(_BATCH_SECONDS / max(seconds, 1e-3), _MOST_GROWTH)
        return growth * sum(self.costs[index] for index in batch)


def share_out(units: Sequence[Unit], indices: Iterable[int], count: int) -> list[list[int]]:
    """At most `count` packs of about equal cost: each unit, dearest first, joins the lightest."""
    packs: list[list[int]] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]
    for index in sorted(indices, key=lambda index: -units[index].cost):
        load, number = loads[0]
        packs[number].append(index)
        heapq.heapreplace(loads, (load + units[index].cost, number))
    return [pack for pack in packs if pack]
