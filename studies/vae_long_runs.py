"""The models that are trained for the paper's full 500,000 steps, side by side."""

from pathlib import Path
from typing import Any

import pandas as pd
from vae_findings import certified_models

from gibbsvi.bounds import format_up

LONG_RUNS: dict[str, dict[str, Any]] = {
    "beta-vae": {"beta": 0.1, "objective": "beta-vae"},
    "pac-bayes": {"beta": 0.1, "objective": "two-roots", "dropout": 0.3},  # as in Figure 1
    "no-dropout": {"beta": 0.1, "objective": "two-roots"},
}
# The findings are judged on these two. They differ in both objective and dropout, and the third
# model is the control that tells the two causes apart.
JUDGED = ("beta-vae", "pac-bayes")
NAMES = {
    "beta-vae": "β-VAE",
    "pac-bayes": "PAC-Bayes, prior with dropout",
    "no-dropout": "PAC-Bayes, prior without dropout",
}


def read_parts(results: Path) -> dict[str, pd.DataFrame]:
    """The bound tables of the long runs that have one."""
    files = {part: results / f"{part}.csv" for part in LONG_RUNS}
    return {part: pd.read_csv(file) for part, file in files.items() if file.exists()}


def judged_pair(tables: dict[str, pd.DataFrame]) -> pd.DataFrame | None:
    return pd.concat(tables[part] for part in JUDGED) if set(JUDGED) <= set(tables) else None


def _row(part: str, table: pd.DataFrame) -> dict[str, str]:
    (model,) = certified_models(table).to_dict("records")
    row = {"model": NAMES[part], "steps": f"{model['steps']:,}", "status": model["status"]}
    if model["status"] != "done":
        return row
    losses = {
        "test": "test",
        "train": "unperturbed_train_nats",
        "gap": "gap",
        "test, certified draw": "test_nats",
    }
    row |= {name: f"{model[column]:.2f}" for name, column in losses.items()}
    for bound in table.query("row == 'model'").to_dict("records"):
        vacuous = bound["certificate_nats"] >= bound["loss_range"]
        row[bound["bound"]] = "vacuous" if vacuous else format_up(bound["certificate_nats"])
    return row


def comparison(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """A row for each model: its losses without weight noise, then its draw and certificates."""
    return pd.DataFrame(_row(part, table) for part, table in tables.items()).fillna("")
