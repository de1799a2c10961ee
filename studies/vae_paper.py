"""The experiment of "On PAC-Bayesian reconstruction guarantees for VAEs", on one data set.

    python studies/vae_paper.py grid beta-vae pac-bayes no-dropout --dataset binarized-mnist

Each part writes its own bound table, so the parts can run at different times. Then Figures 1 and 2
and a verdict on each of the paper's findings (see vae_findings.py) are made from the tables that
exist. With no part, only that is done. Running a part again resumes it.
"""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from cyclopts import App, Parameter
from vae_findings import FEWEST_STEPS, PAPER_STEPS, judge
from vae_long_runs import LONG_RUNS, comparison, judged_pair, read_parts
from vae_paper_figures import draw_figures

import vae_certificates
from gibbsvi.report import print_table, write_table
from gibbsvi.runs import Execution, InputError, check_number, run_cli
from vae_certificates.reporting import write_tables

app = App(help=__doc__)
PUBLISHED_BUDGET = FEWEST_STEPS / PAPER_STEPS


def paper_grid(dataset: str, budget: float) -> dict[str, Any]:
    """The preset's models that are in the paper, each with the same number of steps."""
    tenth = max(1, round(check_number("budget", budget, low=0, low_open=True) * PAPER_STEPS / 10))
    config = vae_certificates.read_preset("paper-mnist")
    config |= {"dataset": dataset, "prior_steps": 9 * tenth, "posterior_steps": tenth}
    for part in config["grid"]:
        if "posterior_steps" in part:
            part["posterior_steps"] = 10 * tenth
        if isinstance(part["objective"], list) and "mcallester" in part["objective"]:
            part["objective"].remove("mcallester")  # the paper's McAllester is the two-root form
        if "posterior_dropout" in part:
            part |= {"prior": "zero", "objective": "two-roots"}  # the one that the paper names
    return config


def settings_of(part: str, dataset: str, budget: float) -> dict[str, Any]:
    if part == "grid":
        return paper_grid(dataset, budget)
    return paper_grid(dataset, 1) | {"grid": [LONG_RUNS[part]]}


def summarise(results: Path) -> pd.DataFrame:
    """Write the figures and the findings from the bound tables in `results`, with the grid's."""
    grid = pd.read_csv(results / "grid.csv")
    draw_figures(grid, results)
    if long_runs := read_parts(results):
        write_table(comparison(long_runs), results / "long-runs", formats=("md", "tex"))
    findings = judge(grid, judged_pair(long_runs))
    write_table(findings, results / "findings")
    return findings


@app.default
def paper(
    *parts: Literal["grid", "beta-vae", "pac-bayes", "no-dropout"],
    dataset: str = "binarized-mnist",
    budget: float = PUBLISHED_BUDGET,
    out: Path | None = None,
    results: Path | None = None,
    data_dir: Path | None = None,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> int:
    """Run the paper's experiment.

    Parameters
    ----------
    parts
        grid is every model, at the budget. The others are one model each, at the paper's 500,000
        steps: the β = 0.1 β-VAE, the PAC-Bayes VAE of Figure 1 with the same β, and as a control
        that model with no dropout in its prior.
    dataset
        The paper uses binarized-mnist and omniglot; omniglot-rebuilt stands in for the second.
    budget
        The share of 500,000 steps that each model of the grid gets. Findings need at least 0.04.
    out
        Where the runs' folders go. Default: out/vae_paper/DATASET.
    results
        Where the tables and figures go. Default: studies/results/vae_paper/DATASET at the default
        budget, and OUT/tables at any other.
    data_dir
        Where the data sets are.
    """
    name = Path("vae_paper", Path(dataset).name)
    out = out or "out" / name
    published = Path(__file__).parent / "results" / name
    results = results or (published if budget == PUBLISHED_BUDGET else out / "tables")
    failed = False
    for part in parts:
        settings = settings_of(part, dataset, budget)
        table = vae_certificates.run(settings, out / part, data_dir=data_dir, execution=execution)
        write_tables(table, results / part)
        failed |= bool((table["status"] != "done").any())
    if (results / "grid.csv").exists():
        print_table(summarise(results).drop(columns="rule"), "The paper's findings")
    elif not parts:
        raise InputError(f"{results} has no grid.csv to summarise. Run the part `grid` first.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(run_cli(app))
