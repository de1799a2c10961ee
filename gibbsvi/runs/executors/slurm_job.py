"""What runs on a Slurm node: one pack of units, which requeues itself before its time limit."""

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from gibbsvi.runs.console import say
from gibbsvi.runs.executors.shipment import Shipment
from gibbsvi.runs.progress import beacon_path
from gibbsvi.runs.worker import Work


@dataclass(frozen=True)
class SlurmJob:
    """What one element of an array runs."""

    shipment: Shipment
    indices: list[int]
    device: str
    threads: int

    def __call__(self) -> None:
        import submitit

        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would sit out a scancel
        requeue: Any = signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        has_advanced = self._advance_check(self.shipment.open())

        def requeue_and_leave(number: int, frame: FrameType | None) -> None:
            try:
                if has_advanced():
                    requeue(number, frame)
                else:  # the next turn would end at the same place
                    say("No task finished or reported progress in this job. Raise --time.")
            finally:  # an exception would surface inside the task, and be recorded as its failure
                os._exit(1)

        signal.signal(signal.SIGUSR2, requeue_and_leave)
        started_mark(self.shipment.path.parent, submitit.JobEnvironment().job_id).touch()
        self.shipment.run(self.indices, self.device, self.threads)

    def _advance_check(self, work: Work) -> Callable[[], bool]:
        """A test of whether the unit that this job begins with has finished or moved on."""
        first = next((index for index in self.indices if not work.is_stored(index)), None)
        if first is None:
            return lambda: True
        beacon = beacon_path(work.store.folder, work.units[first].name)
        beacon.unlink(missing_ok=True)
        return lambda: work.is_stored(first) or beacon.exists()

    def checkpoint(self) -> Any:
        """Tells submitit to requeue this same job. All of its state is in the result folder."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def started_mark(folder: Path, job: str) -> Path:
    """The file that tells a job that died in a task from one that could not begin."""
    return folder / f"{job}.started"
