"""A fit's clock: kernels tell it how far they are, and it tells them when their time is up."""

import math
import time

from gibbsvi.runs.console import duration


class Clock:
    """Shared by all the parts of one `Target`. Without `seconds`, time is never up."""

    def __init__(self, seconds: float | None = None) -> None:
        self.started = time.monotonic()
        self.end = math.inf if seconds is None else self.started + seconds
        self.done = ""  # of a call that fits several batches
        self.stage = ""
        self.fraction: float | None = None
        self.ran_out = False  # whether a kernel has been told to stop

    def at(self, stage: str, fraction: float | None = None) -> None:
        """Note what is being done, and what share of that stage is behind."""
        self.stage, self.fraction = stage, fraction

    def is_up(self) -> bool:
        """Whether to stop. A yes fails the fit, so ask only when there is more work to do."""
        self.ran_out = self.ran_out or time.monotonic() >= self.end
        return self.ran_out

    @property
    def left(self) -> float:
        """Seconds, for planning. Reading them fails no fit."""
        return self.end - time.monotonic()

    def describe(self) -> tuple[float | None, str]:
        """The share of the stage that is done, if it is known, and the same in words."""
        stage, fraction = self.stage, self.fraction
        share = "" if fraction is None else f" {fraction:.0%}"
        spent = duration(time.monotonic() - self.started)
        return fraction, ", ".join(filter(None, [self.done, stage + share, f"{spent} so far"]))
