"""Log-log plots of a metric against n: a panel for each method, a colour for each lam."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gibbsvi.evaluation.metric import Heading
from gibbsvi.report import COLOURS, MARKERS, paper_style, plain_text, save_figure
from gibbsvi.study.summary import Study

MAX_COLUMNS = 3
MAX_LEGEND = 16


@dataclass(frozen=True)
class Panel:
    title: str
    metric: Heading
    summary: pd.DataFrame
    rates: pd.DataFrame


def panels_of(study: Study, metric: str, prefix: str = "") -> list[Panel]:
    rows, rates = (table[table["metric"] == metric] for table in (study.summary, study.rates))
    return [
        Panel(f"{prefix}{method}", study.headings[metric], group, rates[rates["method"] == method])
        for method, group in rows.groupby("method", sort=False)
    ]


def _label(lam: str, rate: pd.DataFrame) -> str:
    power = re.fullmatch(r"n(?:\^|\*\*)(?:(-?[0-9.]+)|\((-?[0-9./]+)\))", lam)
    label = "$\\lambda$ = " + (f"$n^{{{power[1] or power[2]}}}$" if power else plain_text(lam))
    if len(rate) and math.isfinite(rate["exponent"].iloc[0]):
        exponent, half = rate["exponent"].iloc[0], (rate["high"] - rate["exponent"]).iloc[0]
        label += f":  exponent {exponent:.2f}" + (f" ± {half:.2f}" if half >= 0.005 else "")
    return label


def _draw(axes: Axes, panel: Panel) -> None:
    handles: list[Line2D] = []
    for index, (lam, rows) in enumerate(panel.summary.groupby("lam", sort=False)):
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[(index + index // 8) % len(MARKERS)]
        axes.errorbar(rows["n"], rows["mean"], 1.96 * rows["se"], color=colour, marker=marker)
        axes.plot(
            rows["n"], rows["bound"], "--", color=colour, lw=1, marker="_" if len(rows) == 1 else ""
        )
        failing = rows[rows["failed"] > 0]
        axes.plot(failing["n"], failing["mean"], "o", mfc="none", mec="black", ms=10, mew=0.7)
        label = _label(str(lam), panel.rates[panel.rates["lam"] == lam])
        handles.append(Line2D([], [], color=colour, marker=marker, label=label))
    handles = handles[:MAX_LEGEND]
    for name in panel.summary.loc[panel.summary["bound"].notna(), "bound_name"].unique():
        handles.append(Line2D([], [], color="0.3", ls="--", lw=1, label=f"{name} bound"))
    if panel.summary["failed"].any():
        ring = Line2D([], [], ls="", marker="o", mfc="none", mec="black", ms=9, mew=0.7)
        ring.set_label("includes failed fits")
        handles.append(ring)
    if panel.metric.nominal is not None:
        handles.append(
            axes.axhline(panel.metric.nominal, color="0.3", ls=":", lw=1, label="nominal")
        )

    sizes = sorted(set(panel.summary["n"]))
    axes.set_xscale("log")
    ticks = sizes[:: math.ceil(len(sizes) / 5)]
    axes.set_xticks(ticks, [f"{n:,}" if n < 10**6 else f"{n:.2g}".replace("+0", "") for n in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    if panel.metric.is_share:
        axes.set_ylim(-0.03, 1.03)
    elif (panel.summary["mean"] > 0).any():
        axes.set_yscale("log")
    title, label = plain_text(panel.title), plain_text(panel.metric.description)
    axes.set(title=title, xlabel="sample size $n$", ylabel=label)
    axes.grid(True)
    axes.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, -0.2), borderaxespad=0)


def draw_rates(panels: Sequence[Panel], stem: Path, shared: bool) -> Path:
    """Write STEM.png and STEM.pdf. `shared` puts all panels on one vertical scale."""
    rows = math.ceil(max(len(panels), 1) / MAX_COLUMNS)
    columns = math.ceil(max(len(panels), 1) / rows)
    lines = min(MAX_LEGEND, max((panel.summary["lam"].nunique() for panel in panels), default=0))
    with paper_style():
        figure = Figure(figsize=(0.7 + 3.2 * columns, rows * (3.3 + 0.19 * lines)))
        grid = figure.subplots(rows, columns, squeeze=False, sharey=shared)
        for index, axes in enumerate(grid.flat):
            if index < len(panels):
                _draw(axes, panels[index])
                if shared and index % columns:
                    axes.set_ylabel("")
            else:
                axes.set_axis_off()
        if not panels:
            figure.text(0.5, 0.5, "No fit has finished.", ha="center")
        return save_figure(figure, stem)
