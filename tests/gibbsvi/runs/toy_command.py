"""A small command on the shared machinery, for tests that kill, starve or scale out a real run.

Each task is a random walk that checkpoints its generator at every step, as training does.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from gibbsvi.runs import Execution, Output, Store, Task, atomic_write, run_cli, run_tasks

app = App(name="toy")


def walk(context, gate, pause, crash, ballast):
    seed, steps = context.spec["seed"], context.spec["steps"]
    checkpoint, generator = context.folder / "checkpoint.json", random.Random(seed)
    step, position = 0, 0.0
    if checkpoint.exists():
        step, position, state = json.loads(checkpoint.read_text())
        generator.setstate((3, tuple(state), None))
    with open(context.folder / "starts", "a") as starts:
        starts.write(f"{os.getpid()} {step}\n")
    if seed == crash:
        os.kill(os.getpid(), signal.SIGKILL)
    while step < steps:
        context.progress(step / steps)
        while gate.exists() and step == steps // 2 and seed > 0:
            context.progress(step / steps)
            time.sleep(0.02)
        time.sleep(pause)
        step, position = step + 1, position + generator.random() - 0.5
        state = [step, position, generator.getstate()[1]]
        atomic_write(checkpoint, json.dumps(state).encode(), sync=False)
    return Output({"position": position, "ballast": "x" * ballast * seed})


@app.default
def run(
    out: Path,
    *,
    tasks: int = 4,
    steps: int = 4,
    pause: float = 0.0,
    crash: int | None = None,
    ballast: int = 0,
    execution: Annotated[Execution, Parameter(name="*")] = Execution(),  # noqa: B008
):
    """While the file OUT.gate exists, every task but the first waits at its middle step."""
    store = Store.create(out, "toy", {"steps": steps}, {"tasks": tasks})

    def one(context):
        return walk(context, Path(f"{store.folder}.gate"), pause, crash, ballast)

    work = [Task({"seed": seed, "steps": steps}, f"walk {seed}", one) for seed in range(tasks)]
    return run_tasks(work, store, execution, title="Walks")


if __name__ == "__main__":
    sys.exit(run_cli(app))
