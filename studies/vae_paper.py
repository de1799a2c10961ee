"""The experiment of "On PAC-Bayesian reconstruction guarantees for VAEs", at a chosen budget.

It runs the paper's grid on one data set, and writes Figures 1 and 2, the bound tables and a
verdict on each of the paper's findings (see vae_findings.py). Running it again resumes it.

    python studies/vae_paper.py --dataset binarized-mnist --budget 0.04 --long
"""

import sys
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from cyclopts import App, Parameter
from vae_findings import PAPER_SIGMA, PAPER_STEPS, judge

import vae_certificates
from gibbsvi.report import print_table, write_table
from gibbsvi.runs import Execution, check_number, read_toml, run_cli
from vae_certificates.grid import PRESET_FOLDER
from vae_certificates.reporting.figures import certificate_figure, gap_figure
from vae_certificates.reporting.tables import write_tables

app = App(help=__doc__)


def paper_grid(dataset: str, budget: float, long: bool) -> dict[str, Any]:
    """The preset's grid, with an even number of steps so that all its models get the same."""
    half = max(1, round(check_number("budget", budget, low=0, low_open=True) * PAPER_STEPS / 2))
    config = read_toml(PRESET_FOLDER / "paper-mnist.toml")
    config |= {"dataset": dataset, "prior_steps": half, "posterior_steps": half}
    for part in config["grid"]:
        if "posterior_steps" in part:
            part["posterior_steps"] = 2 * half
    if long:
        full = {"beta": 0.1, "prior_steps": PAPER_STEPS // 2, "posterior_steps": PAPER_STEPS // 2}
        config["grid"] += [full | {"objective": "beta-vae"}, full | {"dropout": 0.3}]
    return config


def line_name(row: pd.Series) -> str:
    """The paper's kind of legend entry in Figure 2."""
    if row["baseline"]:
        return "β-VAE" if row["objective"] == "beta-vae" else "marginal-KL β-VAE"
    words = [
        row["objective"],
        "β-VAE prior" if row["prior"] == "beta-vae" else f"{row['prior']} prior",
    ]
    words += ["dropout"] if row["dropout"] > 0 or row["posterior_dropout"] > 0 else []
    return ", ".join(words + (["attenuated"] if row["attenuation"] < 1 else []))


def write_results(table: pd.DataFrame, results: Path) -> pd.DataFrame:
    write_tables(table, results / "bounds")
    grid = table[(table["steps"] == table["steps"].min()) & (table["sigma"] == PAPER_SIGMA)]
    grid = grid[grid["objective"] != "mcallester"]  # the paper's McAllester is the two-root form
    tight = (grid["dropout"] > 0) & (grid["attenuation"] == 1)
    certificate_figure(grid[tight | (grid["objective"] == "beta-vae")], results / "figure1")
    # As in the paper, priors that need no data are shown with attenuation only.
    grid = grid[(grid["prior"] == "beta-vae") | (grid["attenuation"] != 1)]
    series = {row["folder"]: line_name(row) for _, row in grid.iterrows()}
    gap_figure(grid, series, results / "figure2")
    findings = judge(table)
    write_table(findings, results / "findings")
    return findings


@app.default
def paper(
    *,
    budget: float,
    dataset: str = "binarized-mnist",
    long: bool = False,
    out: Path | None = None,
    results: Path | None = None,
    data_dir: Path | None = None,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> int:
    """Run the paper's grid.

    Parameters
    ----------
    budget
        The share of the paper's 500,000 steps that each model gets. Findings need at least 0.04.
    dataset
        The paper uses binarized-mnist and omniglot; omniglot-rebuilt stands in for the second.
    long
        Add the β = 0.1 β-VAE and one PAC-Bayes VAE at the full 500,000 steps.
    out
        The run's folder. Default: out/vae_paper/DATASET.
    results
        Where the tables and figures go. Default: studies/results/vae_paper/DATASET.
    data_dir
        Where the data sets are.
    """
    name = Path("vae_paper", Path(dataset).name)
    config = paper_grid(dataset, budget, long)
    table = vae_certificates.run(
        config, out or "out" / name, data_dir=data_dir, execution=execution
    )
    findings = write_results(table, results or Path(__file__).parent / "results" / name)
    print_table(findings.drop(columns="rule"), "The paper's findings")
    return int((table["status"] != "done").any())


if __name__ == "__main__":
    sys.exit(run_cli(app))
