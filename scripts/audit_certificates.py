"""Audit the certificates: train and certify many times, and count how often each bound fails.

Every repeat takes a new sample of `strokes`, learns a prior on part of it, and trains the
posterior on the product bound itself. A bound fails when it is below the true risk, which is
estimated from fresh images. The loss on the bound set, with nothing added, is the control: it is
no certificate, and the audit has to say so.

    python scripts/audit_certificates.py
"""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from cyclopts import App, Parameter
from matplotlib.figure import Figure
from scipy import stats

from gibbsvi.report import COLOURS, MARKERS, paper_style, print_table, save_figure, write_table
from gibbsvi.runs import (
    Execution,
    Output,
    RunSummary,
    Store,
    Task,
    TaskContext,
    check_number,
    derive_seed,
    run_cli,
    run_tasks,
)
from vae_certificates.certification.certificate import Subject, measure
from vae_certificates.certification.claims import BOUNDS, claim
from vae_certificates.certification.identity import seeds_for
from vae_certificates.certification.weights import draw_weights, weights_of
from vae_certificates.data import strokes
from vae_certificates.experiment.candidate import Candidate, build_candidates
from vae_certificates.experiment.grid import read_grid
from vae_certificates.training import train

SETTINGS = {
    "hidden": 24,
    "latents": 6,
    "batch_size": 50,
    "learning_rate": 0.01,
    "prior_fraction": 0.25,
    "prior_steps": 120,
    "posterior_steps": 20,
    "posterior_learning_rate": 3e-4,
    "objective": "product",
    "precision": "float32",
    "bound": list(BOUNDS),
}
IMAGES, FRESH_IMAGES = 2000, 4000
DELTAS = (0.05, 0.2, 0.5, 0.8)
SIGNIFICANCE = 0.001  # of the binomial test behind each verdict
CONTROL = "control: bound-set loss"
CPU = torch.device("cpu")
app = App(help=__doc__)


def train_and_draw(candidate: Candidate) -> Subject:
    images, vae = candidate.images.for_training(), candidate.network()
    centres = []
    for stage, part in (("prior", images[candidate.split.prior]), ("posterior", images)):
        recipe = candidate.recipe(stage)
        assert recipe is not None
        trained = train(vae, part, recipe, device=CPU)
        vae.load_state_dict(trained.weights)
        centres.append(weights_of(vae))
    drawn = draw_weights(
        vae, centres[1], candidate.settings.sigmas, seeds_for(candidate.identity)["weights"]
    )
    data = candidate.identity, candidate.images, candidate.split
    return Subject(*data, vae, centres[0], centres[1], drawn, trained.noise)


def one_repeat(repeat: int, _: TaskContext) -> Output:
    images = strokes(IMAGES + FRESH_IMAGES, derive_seed("audit", repeat))
    data = {"dataset": images[:IMAGES], "test_images": images[IMAGES:], "seed": repeat}
    (candidate,) = build_candidates(read_grid(SETTINGS | data), None)
    measured = measure(train_and_draw(candidate), CPU)
    facts = measured.facts
    rows = []
    for delta in DELTAS:
        values = {b: claim(b, measured.losses, facts, delta)["certificate_nats"] for b in BOUNDS}
        values[CONTROL] = float(measured.losses["losses"].mean())
        for name, value in values.items():
            truth = facts["stochastic"] if name == "averaged" else facts
            risk = {"risk": truth["test_nats"], "se": truth["test_se_nats"]}
            rows.append({"bound": name, "delta": delta, "slack": value - risk["risk"], **risk})
    return Output({"rows": rows})


def summarise(trials: pd.DataFrame, lost: int) -> pd.DataFrame:
    """Failures of each bound at each delta. `lost` repeats gave no certificate at all."""
    rows: list[dict[str, Any]] = []
    for (name, delta), part in trials.groupby(["bound", "delta"], sort=False):
        failures = int((part["slack"] < 0).sum())
        test = stats.binomtest(failures, len(part), delta, alternative="greater")
        rows.append(
            {
                "bound": name,
                "delta": delta,
                "repeats": len(part),
                "failed_runs": lost,
                "failures": failures,
                "failure_rate": failures / len(part),
                "within_2_se_of_the_risk": int((part["slack"].abs() < 2 * part["se"]).sum()),
                "median_slack_nats": part["slack"].median(),
                "mean_risk_nats": part["risk"].mean(),
                "verdict": "exceeds δ" if test.pvalue < SIGNIFICANCE else "within δ",
            }
        )
    return pd.DataFrame(rows).sort_values("delta", kind="stable")


def draw(trials: pd.DataFrame, table: pd.DataFrame, stem: Path) -> None:
    with paper_style():
        figure = Figure(figsize=(9, 4))
        rates, slacks = figure.subplots(1, 2)
        rates.plot([0, 1], [0, 1], color="0.6", lw=0.8, label="failure rate = δ")
        for number, name in enumerate(trials["bound"].unique()):
            style = {"color": COLOURS[number], "ls": "-" if name in BOUNDS else "--"}
            part = table[table["bound"] == name]
            marker = {"marker": MARKERS[number], "fillstyle": "none", "ms": 6}
            rates.plot(part["delta"], part["failure_rate"], label=name, **style, **marker)
            chosen = (trials["bound"] == name) & (trials["delta"] == DELTAS[0])
            slacks.ecdf(np.asarray(trials["slack"][chosen]), **style)
        rates.set(xlabel="δ", ylabel="Share of repeats in which the bound fails")
        slacks.axvline(0, color="0.6", lw=0.8)
        slacks.set_xlabel(f"Certificate minus true risk at δ = {DELTAS[0]} (nats per image)")
        slacks.set_ylabel("Share of repeats below")
        figure.legend(loc="outside lower center", ncols=4)
        save_figure(figure, stem)


@app.default
def audit(
    *,
    out: Path = Path("out/vae_audit"),
    results: Path = Path(__file__).parents[1] / "studies" / "results" / "vae_audit",
    repeats: int = 300,
    execution: Annotated[Execution | None, Parameter(name="*")] = None,
) -> RunSummary:
    """Run or resume the repeats in OUT, and write the table and the figure in RESULTS."""
    check_number("repeats", repeats, low=1, high=100_000, integer=True)
    design = {"settings": SETTINGS, "images": [IMAGES, FRESH_IMAGES], "deltas": DELTAS}
    store = Store.create(out, "vae-audit", design, {"repeats": repeats})
    tasks = [Task({"repeat": i}, f"repeat {i}", partial(one_repeat, i)) for i in range(repeats)]
    summary = run_tasks(tasks, store, execution, title="Repeats", threads=1)
    records = filter(None, (store.get(task.spec) for task in tasks))
    trials = pd.DataFrame(row for record in records for row in record.values.get("rows", []))
    if not trials.empty:
        table = summarise(trials, summary.failed)
        write_table(table, results / "audit", formats=("csv", "md"))
        draw(trials, table, results / "audit")
        print_table(table, "Failures against δ")
    return summary


if __name__ == "__main__":
    sys.exit(run_cli(app))
