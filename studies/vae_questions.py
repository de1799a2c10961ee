"""Why a finding of the paper is or is not reproduced: the few trainings that tell.

    python studies/vae_questions.py ladder --budget 0.04

Each part's rule is at the top of its file: vae_ladder.py, vae_core.py, vae_overfitting.py or
vae_close_calls.py. Tables are written as their rows arrive, and running a part again resumes it.
"""

import sys
from pathlib import Path
from typing import Annotated, Literal, get_args

import vae_close_calls
import vae_core
import vae_ladder
import vae_overfitting
from cyclopts import App, Parameter
from vae_findings import FINDINGS
from vae_readings import RESULTS, Study

from gibbsvi.runs import Execution, InputError, check_number, run_cli, say

app = App(help=__doc__)
Part = Literal["ladder", "core", "sigma", "baseline", "priors", "posteriors", "dropout", "seeds"]


@app.default
def questions(
    *parts: Part,
    dataset: str = "binarized-mnist",
    reading: Literal["authors", "paper"] = "authors",
    budget: float = 1,
    short: bool = False,
    same_steps: bool = False,
    finding: tuple[int, ...] = (5, 9),
    out: Path = Path("out/vae_questions"),
    results: Path = RESULTS / "vae_questions",
    data_dir: Path | None = None,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> int:
    """Run some of the parts.

    Parameters
    ----------
    parts
        ladder goes from the paper's text to its authors' code, one change at a time. core is a
        quarter of the grid, which judges all findings but the last, and sigma judges that one.
        baseline, priors and posteriors ask whether PAC-Bayes models match the β-VAE's best
        checkpoint or only its last. dropout tests that it matters most at small β. seeds repeats
        close calls.
    dataset
        binarized-mnist, omniglot, or omniglot-rebuilt in its place.
    reading
        The authors' code or the paper's text. The ladder has both.
    budget
        The share of the full number of steps.
    short
        For posteriors and dropout: cut the posterior to 4% of its steps, and leave the prior whole.
    same_steps
        For core: give each PAC-Bayes model only the β-VAE's steps, as the paper's text does.
    finding
        For seeds: a finding's number, from 1 to 9. Give it again for more.
    out
        Where the runs' folders go.
    results
        Where the tables go, under the budget and the data set.
    data_dir
        Where the data sets are.
    """
    if not parts:
        raise InputError(f"Name a part: {', '.join(get_args(Part))}.")
    if short and not set(parts) <= {"posteriors", "dropout"}:
        raise InputError("--short is for the parts posteriors and dropout. Run the others apart.")
    if same_steps and set(parts) != {"core"}:
        raise InputError("--same-steps is for the part core. Run the others apart.")
    numbers = [check_number("finding", n, low=1, high=len(FINDINGS), integer=True) for n in finding]
    study = Study(dataset, budget, out, results, data_dir, execution or Execution())
    failed = False
    for part in parts:
        if part == "ladder":
            table = vae_ladder.ladder(study)
        elif part == "core":
            table = vae_core.core(study, reading, same_steps)
        elif part == "sigma":
            table = vae_core.sigma(study, reading)
        elif short:
            table = getattr(vae_overfitting, part)(study, reading, short)
        elif part == "seeds":
            table = vae_close_calls.seeds(study, reading, numbers)
        else:
            table = getattr(vae_overfitting, part)(study, reading)
        failed |= bool((table["status"] != "done").any())
    say(f"The tables are in {study.table('')}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(run_cli(app))
