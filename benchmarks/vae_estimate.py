"""How long studies/vae_experiment.py will take, from a few timed steps of each kind of stack in it.

python benchmarks/vae_estimate.py --device cuda
"""

import functools
import importlib
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from cyclopts import App

from gibbsvi.report import print_table
from gibbsvi.runs import run_cli
from vae_certificates.certification.scoring import score
from vae_certificates.data import strokes
from vae_certificates.devices import choose_device, describe_device
from vae_certificates.experiment.candidate import Candidate, build_candidates
from vae_certificates.experiment.grid import read_grid
from vae_certificates.experiment.plan import training_spec
from vae_certificates.experiment.run import GPU_STACK
from vae_certificates.experiment.tasks import stacks
from vae_certificates.training import Recipe, stack_key
from vae_certificates.training.engines.choice import choose_engine
from vae_certificates.training.feed import BLOCK
from vae_certificates.training.stack import Stack

TIMED_BLOCKS = 2
TIMED_IMAGES = 1000
IMAGES = 70_000  # MNIST's; Omniglot has half as many, so its certificates are quicker

Config = dict[str, Any]
app = App(help=__doc__)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """On the CPU it is the processor's time for each thread, which other programs do not change."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    started = clock()
    work()
    return (clock() - started) / (torch.get_num_threads() if device.type == "cpu" else 1)


class Stopwatch:
    """Times each kind of work once, on generated images of MNIST's size."""

    def __init__(self, device: torch.device, stack: int) -> None:
        self.device, self.stack = device, stack
        self.images = strokes(TIMED_IMAGES, seed=0)
        self.known: dict[object, float] = {}

    def _once(self, key: object, measure: Callable[[], float]) -> float:
        if key not in self.known:
            self.known[key] = measure()
        return self.known[key]

    def training(self, candidates: list[Candidate], recipes: list[Recipe]) -> float:
        """A step's time grows in a line with the stack, so the two ends of that line are timed."""
        vae, recipe = candidates[0].network(), max(recipes, key=lambda each: each.dropout)

        def step(models: int) -> float:
            images = torch.from_numpy(self.images).to(self.device)
            stack = Stack([vae] * models, [recipe] * models, images, (28, 28))
            blocks = range(TIMED_BLOCKS if recipe.steps >= TIMED_BLOCKS * BLOCK else 1)
            stack.run_block(0).tolist()
            seconds = _seconds(lambda: [stack.run_block(b).tolist() for b in blocks], self.device)
            return seconds / min(len(blocks) * BLOCK, recipe.steps)

        kind: object = stack_key(recipe), candidates[0].settings.activation, recipe.dropout > 0
        if self.device.type == "cuda":  # only its memory traffic counts, and compiling is slow
            kind = choose_engine(vae, recipe, self.device)[0], recipe.noisy, recipe.per_weight
        ends = [1, self.stack]
        times = [self._once((kind, models), functools.partial(step, models)) for models in ends]
        return recipe.steps * float(np.interp(len(recipes), ends, times))

    def certificate(self, candidate: Candidate) -> float:
        """Two and a half passes over the images, and one of the sampled weights' test loss."""
        vae, rest = candidate.network(), (self.images, candidate.likelihood, 0, self.device)
        passes: list[tuple[float, Callable[[], object]]] = [
            (2.5, functools.partial(score, vae, *rest)),
            (
                1 if "averaged" in candidate.settings.bound else 1 / 7,
                functools.partial(score, vae, *rest, (0.01, 0.01)),
            ),
        ]
        each = (
            share * self._once(number, functools.partial(_seconds, work, self.device))
            for number, (share, work) in enumerate(passes)
        )
        return sum(each) * IMAGES / TIMED_IMAGES

    def parts(self, config: Config) -> pd.Series:
        """Seconds for each `order` of a grid. A prior counts where it is first needed."""
        grid = read_grid(config | {"dataset": "strokes", "size": 100})
        candidates, trained, seconds = build_candidates(grid, None), [], {}  # type: ignore[var-annotated]
        for order in sorted({candidate.settings.order for candidate in candidates}):
            chosen = [candidate for candidate in candidates if candidate.settings.order == order]
            seconds[order] = sum(map(self.certificate, chosen))
            for stage in ("prior", "posterior"):
                fresh = [
                    candidate
                    for candidate in chosen
                    if training_spec(candidate, stage) not in trained
                ]
                trained += [training_spec(candidate, stage) for candidate in fresh]
                for group in stacks(fresh, stage, self.stack):
                    members = list(group.values())
                    recipes = [
                        recipe for candidate in members if (recipe := candidate.recipe(stage))
                    ]
                    seconds[order] += self.training(members, recipes)
        return pd.Series(seconds)


def estimate(grids: Iterable[tuple[str, Config]], device: torch.device, stack: int) -> pd.DataFrame:
    """Minutes for each part of each named grid, one task at a time, with their sums."""
    watch = Stopwatch(device, stack)
    minutes = pd.DataFrame({name: watch.parts(config) / 60 for name, config in grids}).T
    minutes = minutes.add_prefix("part ").assign(minutes=minutes.sum(axis=1))
    minutes.loc["the whole"] = minutes.sum()
    return np.ceil(minutes).astype(int).rename_axis("grid").reset_index()


@app.default
def main(
    *,
    dataset: tuple[str, ...] = ("binarized-mnist", "omniglot"),
    reading: tuple[Literal["authors", "paper"], ...] = ("authors", "paper"),
    budget: float = 1,
    stack: int | None = None,
    device: str = "auto",
) -> None:
    """Print the minutes for each grid. The options are those of the experiment."""
    sys.path.append(str(Path(__file__).parents[1] / "studies"))
    grid_of = importlib.import_module("vae_readings").grid_of
    grids = [(f"{r}, {Path(d).stem}", grid_of(r, d, budget)) for r in reading for d in dataset]
    chosen = choose_device(device)
    size = stack or (GPU_STACK if chosen.type == "cuda" else 1)
    table = estimate(grids, chosen, size)
    print_table(table, f"Minutes on {describe_device(chosen)}, in stacks of up to {size}")
    hours = table["minutes"].iloc[-1] / 60
    print(
        f"The whole will take about {hours:,.1f} hours, without compiling, checkpoints and reports."
    )


if __name__ == "__main__":
    sys.exit(run_cli(app))
