"""A command's time limit: work stops early enough to be saved and reported before it.

Work can stop between two tasks, and wherever a task reports its progress. The first such stretch
of a command is always done, so that repeating the command ends, however short the limit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import time as clock  # the wall's, which worker processes share

from gibbsvi.runs.execution import Execution, limit_in_seconds
from gibbsvi.runs.tasks import RunError

# Kept back for the last checkpoint, the report and the exit: this many seconds, plus this share.
RESERVE_SECONDS, RESERVE_SHARE = 15.0, 0.05
MOST_RESERVED = 0.5


class OutOfTime(RunError):
    """The run reached its `stop_after`. What was done is stored, and the same call carries on."""


@dataclass
class Deadline:
    """When work must stop, and whether any has begun."""

    end: float
    begun: bool = False


class Watch:
    """One process's view of the deadline. It says stop when one more stretch might overrun it."""

    def __init__(self, deadline: Deadline) -> None:
        self.end, self.excused = deadline.end, not deadline.begun
        self.last: float | None = None
        self.longest = 0.0

    def is_due(self) -> bool:
        now, excused = clock(), self.excused
        if self.last is not None:
            self.longest = max(self.longest, now - self.last)
        self.last, self.excused = now, False
        return not excused and now + self.longest >= self.end


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def time_limit(execution: Execution | None) -> Iterator[Deadline | None]:
    """Count `execution.stop_after` from now, unless a caller is counting already."""
    deadline = _current.get()
    if deadline is None and execution is not None and execution.stop_after is not None:
        seconds = limit_in_seconds(execution.stop_after)
        reserve = min(RESERVE_SECONDS + RESERVE_SHARE * seconds, MOST_RESERVED * seconds)
        deadline = Deadline(clock() + seconds - reserve)
    token = _current.set(deadline)
    try:
        yield deadline
    finally:
        _current.reset(token)
