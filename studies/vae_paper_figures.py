"""Figures 1 and 2 of "On PAC-Bayesian reconstruction guarantees for VAEs", from a bound table."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from vae_findings import (
    BETA_VAE,
    CERTIFIED,
    LEARNT,
    PAC_BAYES,
    READINGS,
    certified_models,
    in_the_papers_words,
)

from gibbsvi.report import COLOURS, paper_style, save_figure
from vae_certificates.reporting import certificate_figure

BASELINES = {"beta-vae": ("β-VAE", "black"), "marginal-kl": ("marginal-KL β-VAE", "0.6")}
OBJECTIVES = {"McAllester": ("McAllester", COLOURS[0]), "quadratic": ("quadratic", COLOURS[1])}
DATA_FREE = {"zero": "*", "random": "D"}
TESTED = {"unperturbed": "without weight noise", "sampled": "under sampled weights"}


def _bar_name(row: pd.Series) -> str:
    if row["baseline"]:
        return f"β-VAE, β = {row['beta']:g}"
    dropout = "dropout" if row["dropout"] else "no dropout"
    return f"{dropout}, β = {row['beta']:g}, {OBJECTIVES[row['objective']][0]}"


def _certificates(table: pd.DataFrame, stem: Path) -> None:
    rows = table.query(f"row == 'model' and ({BETA_VAE} or {CERTIFIED})")
    rows = rows.sort_values(["dropout", "beta"], ascending=[False, True], kind="stable")
    certificate_figure(rows.assign(model=rows.apply(_bar_name, axis=1)).reset_index(), stem)


def _gaps(axes: Axes, models: pd.DataFrame, dropout: bool, sampled: bool) -> None:
    """Lines join the values of β. Filled markers are for attenuation."""
    aside = f", {TESTED['unperturbed']}" * sampled
    for objective, (name, grey) in BASELINES.items():
        rows = models[models["objective"] == objective].sort_values("beta")
        axes.plot(rows["gap"], rows["test"], "--s", color=grey, ms=4, label=name + aside)
    labelled = models.query(BETA_VAE).sort_values("test").to_dict("records") if dropout else []
    for number, row in enumerate(labelled):  # the lowest two nearly coincide
        where = {"xytext": (8, 3 if number else -8), "textcoords": "offset points"}
        axes.annotate(f"β = {row['beta']:g}", (row["gap"], row["test"]), size=8, **where)  # type: ignore[arg-type]
    learnt = models.query(f"{LEARNT} and (dropout > 0) == {dropout}")
    free = models.query(f"{PAC_BAYES} and attenuation < 1 and (posterior_dropout > 0) == {dropout}")
    for objective, (name, colour) in OBJECTIVES.items():
        for attenuated, suffix in ((False, ""), (True, ", attenuated")):
            rows = learnt[learnt["objective"] == objective]
            rows = rows[(rows["attenuation"] < 1) == attenuated].sort_values("beta")
            fill = colour if attenuated else "none"
            axes.plot(rows["gap"], rows["test"], "-o", label=name + suffix, color=colour, mfc=fill)
        for prior, marker in DATA_FREE.items():
            rows = free[(free["objective"] == objective) & (free["prior"] == prior)]
            look = {"color": colour, "mec": "black", "mew": 0.5, "ms": 12 if marker == "*" else 6}
            label = f"{prior} prior, {name}, attenuated"
            axes.plot(rows["gap"], rows["test"], marker, label=label, zorder=3, **look)  # type: ignore[arg-type]
    axes.set_title("With dropout" if dropout else "Without dropout")
    axes.margins(0.15, 0.05)
    axes.grid()


def draw_figures(table: pd.DataFrame, folder: Path, reading: str = "paper") -> None:
    """The models that are done. If others are not, the titles say so."""
    planned = certified_models(table, reading)
    models = planned.query("status == 'done'")
    if models.empty:
        return
    partial = f" (partial: {len(models)} of {len(planned)} models)" * (len(models) < len(planned))
    name = models["dataset"].iloc[0]
    _certificates(
        in_the_papers_words(table, reading).assign(dataset=name + partial), folder / "figure1"
    )
    fewest, most = int(models["steps"].min()), int(models["steps"].max())
    steps = f"{fewest:,}" + f" to {most:,}" * (most > fewest)
    with paper_style():
        figure = Figure(figsize=(10, 5.2))
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        weights = READINGS[reading].weights
        _gaps(left, models, dropout=True, sampled=weights == "sampled")
        _gaps(right, models, dropout=False, sampled=weights == "sampled")
        left.set_ylabel(f"Test loss {TESTED[weights]} (nats per image)")
        for axes in (left, right):
            axes.set_xlabel("Test loss minus training loss")
        figure.suptitle(f"{name}, {steps} steps{partial}")
        pairs = zip(left.lines, right.lines, strict=True)  # part of a grid lacks some series
        shown = [a for a, b in pairs if np.size(a.get_xdata()) or np.size(b.get_xdata())]
        figure.legend(handles=shown, loc="outside lower center", ncols=3)
        save_figure(figure, folder / "figure2")
