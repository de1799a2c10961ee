"""The experiment of "On PAC-Bayesian reconstruction guarantees for VAEs", at three sizes.

    python studies/vae_paper.py small      # ten short models on binarised MNIST: minutes
    python studies/vae_paper.py figure1    # Figure 1 and its bounds at the paper's length: hours
    python studies/vae_paper.py full       # all 74 models on each data set: work for a GPU

It first says how long it will take and how much disk it needs, and ends on one page with the
findings, both figures and the table. After a stop, the same command goes on.
"""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from vae import core, ladder, overfitting
from vae.experiment import Experiment
from vae.questions import Study
from vae.readings import ReadingName
from vae.sizes import SIZES

from gibbsvi.runs import Execution, InputError, check_number, run_cli
from vae_certificates.data import built_in_name

app = App(help=__doc__, help_format="markdown")
COMMITTED = Path(__file__).parent / "results"
QUESTIONS = {  # each with its function and its budget
    "ladder": (lambda study, reading: ladder.ladder(study), 0.02),
    "core": (core.core, 0.04),
    "baseline": (overfitting.baseline, 1),
    "dropout": (overfitting.dropout, 1),
}
Part = Literal["small", "figure1", "full", "ladder", "core", "baseline", "dropout"]


@app.default
def paper(
    part: Part,
    /,
    *,
    reading: ReadingName | None = None,
    dataset: tuple[str, ...] = (),
    data_dir: Path | None = None,
    out: Path | None = None,
    results: Path | None = None,
    budget: float | None = None,
    beta: tuple[float, ...] = (),
    merge: tuple[Path, ...] = (),
    estimate: bool = False,
    stack: int | None = None,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> int:
    """Run one size of the experiment, or one further question.

    Parameters
    ----------
    part
        A size: small, figure1 or full. Or a further question: ladder goes from the paper's text to
        its authors' code, one change at a time; core is a quarter of the grid; baseline asks
        whether the β-VAE over-trains; dropout, whether dropout matters most at small β.
    reading
        Follow the paper's text, or its authors' code. Default: text for a size, and authors for a
        question.
    dataset
        Give it once for each. Default: binarized-mnist, and for figure1 and full omniglot too.
        omniglot-rebuilt stands in for that.
    data_dir
        Where the data sets are, or are downloaded to.
    out
        The folder for everything. Default: one under out/vae_paper.
    results
        A folder of tables that gathers rows across machines and days. Those that it holds count as
        done. Default, for figure1 and full without --out or --budget: studies/results/vae_paper.
    budget
        The share of the paper's number of steps, in place of the part's own.
    beta
        Train only the models with this β: one prior, its posteriors and its baseline.
    merge
        Train nothing, and take in the rows of this bounds.csv, or of the one in this folder.
    estimate
        Only say how long it will take.
    stack
        Models to train as one batched network. Default: 32 on a GPU, 1 on a CPU.
    """
    options = {"data_dir": data_dir, "stack": stack, "execution": execution or Execution()}
    dataset = tuple(built_in_name(name) or name for name in dataset)  # it picks presets and folders
    if budget is not None:
        check_number("budget", budget, low=0, low_open=True)
    if part in QUESTIONS:
        if beta or merge or estimate:
            raise InputError("--beta, --merge and --estimate are for small, figure1 and full.")
        (ask, own_budget), status = QUESTIONS[part], 0
        places = out or Path("out/vae_questions"), results or out or COMMITTED / "vae_questions"
        for name in dataset or ("binarized-mnist",):
            study = Study(name, budget or own_budget, *places, options)
            status |= (ask(study, reading or "authors")["status"] != "done").any()
            print(f"Tables: {study.table('')}")
        return int(status)

    reading = reading or "text"
    if budget == SIZES[part].budgets[reading]:
        budget = None
    if results is None and out is None and budget is None and part != "small":
        results = COMMITTED / "vae_paper"
    if merge and (results is None or beta or estimate):
        raise InputError("--merge needs a table of --results, and takes no --beta or --estimate.")
    experiment = Experiment(part, reading, budget, out, results, options)
    jobs = experiment.jobs(dataset or SIZES[part].datasets)
    if estimate:
        experiment.announce(jobs, beta or None)
        return 0
    return experiment.merge(jobs, merge) if merge else experiment.carry_out(jobs, beta or None)


if __name__ == "__main__":
    sys.exit(run_cli(app))
