"""The whole experiment of "On PAC-Bayesian reconstruction guarantees for VAEs", in one command.

    python studies/vae_experiment.py --stop-after 9m

It runs the paper's grid at full length on both data sets, as the authors' code has it and as the
paper's text has it, and writes Figures 1 and 2, the bound tables and a verdict on each finding.
The same command goes on after a stop. Until the end, what is missing is shown as pending.
benchmarks/vae_estimate.py says how long it will take.
"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
from cyclopts import App, Parameter
from vae_findings import FINDINGS, judge
from vae_paper_figures import draw_figures
from vae_readings import RESULTS, Config, Study, grid_of

from gibbsvi.report import print_table, write_table
from gibbsvi.runs import Execution, InputError, OutOfTime, digest, run_cli, say, time_limit
from vae_certificates import data
from vae_certificates.reporting import write_tables

app = App(help=__doc__)
Reading = Literal["authors", "paper"]


def summarise(study: Study, reading: str, table: pd.DataFrame) -> None:
    """One grid's bound table, figures and findings."""
    folder = study.table(reading)
    write_tables(table, folder / "grid")
    draw_figures(table, folder, reading)
    write_table(judge(table, reading=reading), folder / "findings")


def bring_up_to_date(study: Study, reading: str, config: Config) -> bool:
    """Run a grid unless it is finished, and say whether every model has its certificate."""
    name = f"{reading}-{digest(config)[:8]}"  # so that a changed grid never passes for finished
    finished = study.work(name) / "finished"
    if finished.exists():
        if not (study.table(reading) / "findings.csv").exists():
            summarise(study, reading, study.bounds(name))
        return True
    say(f"\n{study.dataset}, in the reading of the {reading}")
    try:
        table = study.run(config, name)
    except OutOfTime:
        summarise(study, reading, study.bounds(name))
        raise
    summarise(study, reading, table)
    if complete := bool((table["status"] == "done").all()):
        finished.touch()
    return complete


def side_by_side(jobs: list[tuple[Study, str]]) -> pd.DataFrame:
    """The verdicts, with a column for each grid."""
    table = pd.DataFrame({"finding": [finding.statement for finding in FINDINGS]})
    for study, reading in jobs:
        file = study.table(reading) / "findings.csv"
        column = f"{reading}, {Path(study.dataset).stem}"
        table[column] = pd.read_csv(file)["verdict"] if file.exists() else "pending"
    return table


@app.default
def experiment(
    *,
    dataset: tuple[str, ...] = ("binarized-mnist", "omniglot"),
    reading: tuple[Reading, ...] = ("authors", "paper"),
    budget: float = 1,
    out: Path = Path("out/vae_experiment"),
    results: Path = RESULTS / "vae_experiment",
    data_dir: Path | None = None,
    stack: int | None = None,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> int:
    """Run the experiment, or go on with it.

    Parameters
    ----------
    dataset
        Give it once for each data set. omniglot-rebuilt stands in for the paper's omniglot.
    reading
        The authors' code or the paper's text. Give it once for each.
    budget
        The share of the full number of steps. Findings need at least 0.04, and three need 1.
    out
        Where the runs' folders go. It can move to another machine or device.
    results
        Where the tables and figures go, under the budget and the data set.
    data_dir
        Where the data sets are, or are downloaded to.
    stack
        Models to train as one batched network. Default: 32 on a GPU, 1 on a CPU.
    """
    execution = execution or Execution()
    if len({Path(name).stem for name in dataset}) < len(dataset):
        raise InputError("Each data set needs a name of its own, for its folder.")
    studies = [Study(name, budget, out, results, data_dir, execution, stack) for name in dataset]
    jobs: list[tuple[Study, str]]
    jobs = [(study, each) for each in dict.fromkeys(reading) for study in studies]
    grids = [grid_of(each, study.dataset, budget) for study, each in jobs]
    with time_limit(execution):
        for name in set(dataset) & set(data.DATASETS):
            data.fetch(name, data_dir)  # now, and not hours into the run
        try:
            complete = [bring_up_to_date(*job, grid) for job, grid in zip(jobs, grids, strict=True)]
        finally:
            verdicts = side_by_side(jobs)
            write_table(verdicts, results / f"budget-{budget:g}" / "findings")
            print_table(verdicts, "The paper's findings")
    return int(not all(complete))


if __name__ == "__main__":
    sys.exit(run_cli(app))
