"""The paper's grid under each reading of it, and the running of its models for a study."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from vae_findings import READINGS
from vae_paper import paper_grid

import vae_certificates
from gibbsvi.runs import Execution, check_number

RESULTS = Path(__file__).parent / "results"
Config = dict[str, Any]


def grid_of(reading: str, dataset: str, budget: float) -> Config:
    """Every model of the paper, with `budget` times the reading's steps."""
    if reading == "paper":
        return paper_grid(dataset, budget)
    preset = "authors-omniglot" if "omniglot" in Path(dataset).name else "authors-mnist"
    return vae_certificates.read_preset(preset) | {"dataset": dataset, "budget": budget}


def models_of(reading: str, dataset: str, budget: float, *parts: Config) -> Config:
    """Some models under the grid's shared settings. They default to McAllester's objective."""
    shared = grid_of(reading, dataset, budget) | {"objective": READINGS[reading].mcallester}
    return shared | {"grid": list(parts)}


def baseline_of(reading: str, dataset: str, budget: float) -> Config:
    """The part for the β-VAE that the paper calls best."""
    parts = grid_of(reading, dataset, budget)["grid"]
    return next(part for part in parts if part.get("objective") == "beta-vae") | {"beta": 0.1}


def folder_of(reading: str) -> str:
    """The run that the questions about long trainings share, since they share models."""
    return f"long-{reading}"


@dataclass(frozen=True)
class Study:
    """One data set at one budget. Both folders are named after them, so no length hides another."""

    dataset: str
    budget: float
    out: Path
    results: Path
    data_dir: Path | None = None
    execution: Execution = field(default_factory=Execution)
    stack: int | None = None

    def __post_init__(self) -> None:
        check_number("budget", self.budget, low=0, low_open=True)

    def work(self, name: str) -> Path:
        """The folder of a run."""
        return self.out / f"budget-{self.budget:g}" / Path(self.dataset).stem / name

    def table(self, name: str) -> Path:
        """The stem of a result."""
        return self.results / f"budget-{self.budget:g}" / Path(self.dataset).stem / name

    def run(self, config: Config, name: str) -> pd.DataFrame:
        """Start or resume a run, and return its bounds.csv."""
        options = {"data_dir": self.data_dir, "execution": self.execution, "stack": self.stack}
        with warnings.catch_warnings():  # vacuous certificates are among the findings
            warnings.filterwarnings("ignore", ".*above the loss of the constant decoder")
            vae_certificates.run(config, self.work(name), **options)  # type: ignore[arg-type]
        return self.bounds(name)

    def bounds(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.work(name) / "bounds.csv")

    def test_curve(self, name: str, folder: str, stage: str | None = None) -> pd.Series:
        """By step, a model's loss at μ on a fixed sample of 500 test images."""
        curves = pd.read_csv(self.work(name) / "curves.csv")
        curves = curves[curves["stage"] == stage] if stage else curves
        return curves[curves["folder"] == folder].set_index("step")["monitor_loss"]
