"""The paper's two figures, from rows of bounds.csv."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from gibbsvi.bounds import format_up
from gibbsvi.report import COLOURS, MARKERS, paper_style, plain_text, save_figure
from vae_certificates.reporting.results import likelihood_of, same_loss

MOST_BARS = 24
MOST_LINES = 20


def _panels(table: pd.DataFrame) -> list[pd.DataFrame]:
    done = table[(table["status"] == "done") & (table["row"] == "model")]
    return [part for _, part in done.groupby(same_loss(done), sort=False, dropna=False)]


def _title(part: pd.DataFrame) -> str:
    name, kind = part["dataset"].iloc[0], part["binarisation"].iloc[0]
    wording = {"as given": "", "none": ", grey"}.get(kind, f", {kind} binarisation")
    return plain_text(f"{name}{wording}{likelihood_of(part.iloc[0])}")


def certificate_figure(table: pd.DataFrame, stem: Path) -> Path | None:
    """Figure 1: each model's test loss with its certificate stacked on it; baselines dashed."""
    panels = [part for part in _panels(table) if not part["baseline"].all()]
    if not panels:
        return None
    bars = [min(part[~part["baseline"]]["folder"].nunique(), MOST_BARS) for part in panels]
    keys = [part[part["baseline"]]["folder"].nunique() + 3 for part in panels]
    heights = [1.0 + max(0.3 * count, 0.2 * key) for count, key in zip(bars, keys, strict=True)]
    with paper_style():
        figure = Figure(figsize=(9, sum(heights)))
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, part in zip(grid[:, 0], panels, strict=True):
            _draw_certificates(axes, part)
        return save_figure(figure, stem)


def _draw_certificates(axes: Axes, part: pd.DataFrame) -> None:
    first = part.drop_duplicates("folder")  # the first bound asked for is the one stacked
    models = first[~first["baseline"]]
    shown = models.nsmallest(MOST_BARS, "certificate_nats").sort_index()
    has_test = shown["test_nats"].notna().all()
    loss = shown["test_nats" if has_test else "empirical_nats"].to_numpy()
    top, places = shown["certificate_nats"].to_numpy(), np.arange(len(shown))
    sensible = top[top <= 2 * shown["constant_decoder_nats"].max()]
    baselines = first[first["baseline"]]
    levels = baselines[f"unperturbed_{'test' if has_test else 'train'}_nats"]
    edge = 1.08 * max(loss.max(), sensible.max(initial=0), *levels)
    axes.barh(places, loss, 0.7, color=COLOURS[5], label="test loss" if has_test else "bound set")
    name = f"certificate ({', '.join(shown['bound'].unique())})"
    hatch = {"facecolor": "white", "edgecolor": COLOURS[0], "hatch": "/////", "linewidth": 0.6}
    axes.barh(places, np.maximum(top - loss, 0), 0.7, left=loss, label=name, **hatch)  # type: ignore[arg-type]
    others = part.drop(first.index)
    others = others[others["folder"].isin(shown["folder"])]
    place_of = dict(zip(shown["folder"], places, strict=True))
    for number, (bound, rows) in enumerate(others.groupby("bound", sort=False)):
        at, style = rows["folder"].map(place_of), {"color": "black", "markerfacecolor": "white"}
        label = f"certificate ({bound})"
        axes.plot(rows["certificate_nats"], at, MARKERS[number], label=label, **style)  # type: ignore[arg-type]
    for number, (label, level) in enumerate(zip(baselines["model"], levels, strict=True)):
        dashes = (5, 2) if number < 7 else (2, 2)
        colour = (*COLOURS[1:5], "0.0", "0.5", COLOURS[0])[number % 7]
        axes.axvline(level, dashes=dashes, color=colour, lw=1.1, label=plain_text(label))
    axes.set_yticks(places, [plain_text(label) for label in shown["model"]])
    cut = f" (the {len(shown)} tightest of {len(models)})" if len(shown) < len(models) else ""
    axes.set(xlim=(0, edge), ylim=(len(shown) - 0.4, -0.6), title=_title(part) + cut)
    axes.set_xlabel("Reconstruction loss (nats per image)")
    values = axes.secondary_yaxis("right")
    claims = zip(shown["bound"], top, strict=True)
    values.set_ticks(places, [f"{format_up(value, 1)} ({bound})" for bound, value in claims])
    values.tick_params(length=0)
    values.spines["right"].set_visible(False)
    beside = axes.transAxes + ScaledTranslation(1.1, 0, axes.figure.dpi_scale_trans)  # in inches
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), bbox_transform=beside, borderaxespad=0)


def gap_figure(table: pd.DataFrame, series: Mapping[str, str], stem: Path) -> Path | None:
    """Figure 2: test loss against generalisation gap. A line joins models that differ only in beta.

    `series` names each model's line, by its folder. As in the paper, the networks are unperturbed.
    """
    panels = [part for part in _panels(table) if part["test_nats"].notna().all()]
    if not panels:
        return None
    with paper_style():
        figure = Figure(figsize=(9, 4.4 * len(panels)))
        grid = figure.subplots(len(panels), squeeze=False)
        for axes, part in zip(grid[:, 0], panels, strict=True):
            _draw_gaps(axes, part.drop_duplicates("folder"), series)
        return save_figure(figure, stem)


def _draw_gaps(axes: Axes, models: pd.DataFrame, series: Mapping[str, str]) -> None:
    # Models far worse than the constant decoder have learnt nothing, and would flatten the plot.
    learnt = models[models["unperturbed_test_nats"] < 1.5 * models["constant_decoder_nats"]]
    names = (learnt if len(learnt) else models)["folder"].map(series)
    names = names[names.isin(names.value_counts(sort=False).nlargest(MOST_LINES).index)]
    lines = models.loc[names.index].groupby(names, sort=False)
    cut = f" ({len(names)} of {len(models)} models)" if len(names) < len(models) else ""
    for number, (name, rows) in enumerate(lines):
        rows = rows.sort_values("beta")
        test = rows["unperturbed_test_nats"]
        gap, colour = test - rows["unperturbed_train_nats"], COLOURS[number % 7]
        axes.plot(
            gap,
            test,
            linestyle="--" if rows["baseline"].all() else "-" if len(rows) > 1 else "",
            marker=MARKERS[number % len(MARKERS)],
            color=colour,
            label=plain_text(name),
        )
        if len(rows) > 1 and (len(lines) <= 4 or rows["baseline"].all()):
            for beta, *point in zip(rows["beta"], gap, test, strict=True):
                where = {"xytext": (4, 4), "textcoords": "offset points"}
                axes.annotate(f"β={beta:g}", tuple(point), size=8, color=colour, **where)  # type: ignore[arg-type]
    axes.margins(0.1)
    axes.grid()
    axes.set(title=_title(models) + cut, ylabel="Test loss without weight noise (nats per image)")
    axes.set_xlabel("Generalisation gap: test loss minus training loss (nats per image)")
    axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)
