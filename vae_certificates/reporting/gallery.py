"""Training curves, reconstructions and samples."""

import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from gibbsvi.report import COLOURS, paper_style, plain_text, save_figure
from vae_certificates.reporting.results import Model

MOST_MODELS = 7
_CURVES = {"loss": "Loss (nats per image)", "rate": "Rate (nats per image)", "kl": "Weights' KL"}


def curves_table(models: list[Model]) -> pd.DataFrame:
    """Every finished training's curves. A posterior's steps carry on from its prior's."""
    parts = []
    for model in models:
        start = 0
        for stage in ("prior", "posterior"):
            record = model.records.get(stage)
            if record and record.arrays:
                names = {"model": model.label, "folder": model.entry["folder"], "stage": stage}
                part = pd.DataFrame(names | record.arrays)
                parts.append(part.assign(step=(part["step"] + start).astype(int)))
                start += record.spec["recipe"]["steps"]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def curves_figure(curves: pd.DataFrame, stem: Path) -> Path | None:
    if curves.empty:
        return None
    columns = [name for name in _CURVES if name in curves and curves[name].notna().any()]
    with paper_style():
        figure = Figure(figsize=(9, 3.1 + 0.1 * curves["folder"].nunique()))
        panels = dict(zip(columns, figure.subplots(1, len(columns), sharex=True), strict=True))
        for number, (_, rows) in enumerate(curves.groupby("folder", sort=False)):
            colour, label = COLOURS[number], plain_text(rows["model"].iloc[0])
            marker = "." if len(rows) < 5 else ""
            for name, axes in panels.items():
                named = label if name == "loss" else None
                axes.plot(rows["step"], rows[name], marker=marker, color=colour, label=named)
            if "monitor_loss" in rows:
                panels["loss"].plot(rows["step"], rows["monitor_loss"], ":", color=colour)
        for name, axes in panels.items():
            axes.set(xlabel="Step", ylabel=_CURVES[name])
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            if name == "kl" and curves[name].max() > 100:
                axes.set_yscale("symlog", linthresh=1)
        if "monitor_loss" in curves:
            panels["loss"].plot([], [], ":", color="0.3", label="dotted: test images")
        figure.legend(loc="outside lower center", ncols=2)
        return save_figure(figure, stem)


def picture_figure(models: list[Model], kind: str, stem: Path) -> Path | None:
    """A row of "reconstructions" or "samples" for each model, under the originals if any."""
    rows, last_originals = [], None
    for model in models:
        if model.certificate is None:
            continue
        arrays, shape = model.records["certificate"].arrays, model.certificate["data"]["shape"]
        data = model.certificate["data"]
        if kind == "reconstructions" and data != last_originals:
            rows.append(
                (f"{model.entry['dataset']}: originals", _strip(arrays["originals"], shape))
            )
            last_originals = data
        rows.append((model.label, _strip(arrays[kind], shape)))
    if not rows:
        return None
    with paper_style():
        figure = Figure(figsize=(9, 0.72 * len(rows)))
        figure.set_layout_engine("none")  # it would cut the labels of axes of fixed aspect
        margins = {"left": 0.25, "right": 0.995, "bottom": 0.01, "top": 0.99, "hspace": 0.08}
        grid = figure.subplots(len(rows), squeeze=False, gridspec_kw=margins)
        for axes, (label, strip) in zip(grid[:, 0], rows, strict=True):
            flat = strip.shape[1] > 40 * strip.shape[0]
            axes.imshow(strip, "gray", vmin=0, vmax=255, aspect="auto" if flat else "equal")
            axes.images[0].set_interpolation("nearest")
            name = plain_text(textwrap.fill(label, 32))
            axes.set_ylabel(name, rotation=0, ha="right", va="center", size=9)
            axes.set(xticks=[], yticks=[], frame_on=False, anchor="W")
        return save_figure(figure, stem)


def _strip(images: NDArray[np.uint8], shape: list[int]) -> NDArray[np.uint8]:
    """Images side by side, with a white line between them. Channels other than RGB are averaged."""
    planes = images.reshape(len(images), *([1, 1, *shape][-3:]))
    if planes.shape[1] != 3:
        planes = planes.mean(axis=1, keepdims=True).astype(np.uint8)
    framed = np.pad(planes, [(0, 0), (0, 0), (0, 0), (0, 1)], constant_values=255)
    strip = np.concatenate(list(framed), axis=2).transpose(1, 2, 0)
    return strip if strip.shape[2] == 3 else strip[:, :, 0]
