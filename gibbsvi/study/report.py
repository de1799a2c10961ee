"""A study's tables, figures and page, made from its stored records alone."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from gibbsvi.report import Page, print_table, write_table
from gibbsvi.runs import Store
from gibbsvi.study.records import open_store, parts_of
from gibbsvi.study.revisions import recomputed_notice
from gibbsvi.study.summary import (
    DIAGNOSTIC_COLUMNS,
    RATE_COLUMNS,
    SUMMARY_COLUMNS,
    Study,
    summarise,
)

READING = (
    "An exponent e means that the mean falls as n^−e; its interval is a 95% bootstrap interval "
    "over replicates. It matches a conjecture if all of that interval is within {margin:g} of it. "
    "“Pre-asymptotic” means that the slopes are still moving, or that λn is too small to tell. "
    "A bound is “tight in rate” if it has the mean's exponent, within the same margin, and “tight” "
    "if it is also at most 4 times the mean. One that “falls too fast” will cross the mean."
)


def readable_rates(rates: pd.DataFrame) -> pd.DataFrame:
    def number(value: float) -> str:
        return f"{value:.3f}" if math.isfinite(value) else ""

    shown = rates[[name for name in ("part", "method", "lam", "metric") if name in rates]].copy()
    shown["exponent"] = rates["exponent"].map(number)
    shown["95% interval"] = [
        f"{low:.3f} to {high:.3f}" if math.isfinite(high - low) else ""
        for low, high in zip(rates["low"], rates["high"], strict=True)
    ]
    shown["conjecture"] = rates["conjecture"].map(number)
    shown["verdict"] = rates["exponent_verdict"]
    shown["bound"] = rates["bound_holds"]
    shown["tightness"] = rates["bound_tight"].replace({"no bound": "", "violated": ""})
    return shown


def print_study(study: Study) -> None:
    """The lead metric of each part, as means and as exponents."""
    parts = study.summary["part"] if "part" in study.summary else study.summary["n"] * 0
    lead = study.summary[
        study.summary["metric"] == study.summary.groupby(parts)["metric"].transform("first")
    ]
    keys = [name for name in ("part", "metric") if name in lead]
    if "part" not in lead:
        columns = ["method", "lam", "n", "mean", "se", "bound", "replicates", "failed"]
        titles = (study.headings[name].description for name in lead["metric"].unique())
        print_table(lead[columns], "Mean " + ", ".join(titles))
    rates = readable_rates(study.rates.merge(lead[keys].drop_duplicates(), on=keys))
    print_table(rates if "part" in lead else rates.drop(columns="metric"), "Exponents and verdicts")


def _flatten(values: Mapping[str, Any]) -> str:
    return ", ".join(
        _flatten(value) if isinstance(value, Mapping) else f"{key} = {str(value)[:48]}"
        for key, value in values.items()
    )


def _add_study(page: Page, store: Store, tables: Study, prefix: str) -> None:
    """Write one study's files, and add its sections to a page."""
    from gibbsvi.study.figures import draw_rates, panels_of

    plan = store.plan
    _write_tables(tables, store.folder)
    page.heading(f"{prefix}Rates")
    for warning in tables.warnings:
        page.notice(warning)
    if plan.get("recomputed"):
        page.notice(recomputed_notice(plan["recomputed"]))
    page.text(" ".join([f"{plan['replicates']:,} data sets for each n.", *plan["notices"]]))
    for index, metric in enumerate(plan["plotted"]):
        stem = store.folder / (f"rates-{metric}" if index else "rates")
        png = draw_rates(panels_of(tables, metric), stem, shared=True)
        title = tables.headings[metric].description
        page.figure(png, f"Mean {title} over data sets, with 95% intervals.")
    page.table(readable_rates(tables.rates)).text(READING.format(margin=plan["margin"]))
    if plan["log_power"]:
        page.text(
            f"Means were divided by log(n)^{plan['log_power']:g} before exponents were fitted."
        )
    page.heading(f"{prefix}Means").text(
        "se is the standard error over data sets. numerical_se is the part of it that comes from "
        "the method's own sampling and quadrature. reference_error comes from estimating the "
        "risk, and is not part of se."
    )
    page.table(tables.summary.drop(columns=["lam_value", "bound_name"]))
    page.heading(f"{prefix}Convergence").table(tables.diagnostics)
    page.heading(f"{prefix}Settings and machines").text(_flatten(store.identity))
    for environment in tables.environments:
        page.text(_flatten(environment))
    page.text(f"The tasks took {tables.seconds:,.0f} s in all.")


def _write_tables(study: Study, folder: Path) -> None:
    for name in ("summary", "rates", "diagnostics"):
        write_table(getattr(study, name), folder / name, formats=("csv",))
    write_table(readable_rates(study.rates), folder / "rates", formats=("md", "tex"))


def _joined(parts: Mapping[str, Study], name: str, columns: list[str]) -> pd.DataFrame:
    if "" in parts:
        return getattr(parts[""], name)
    frames = [getattr(tables, name).assign(part=part) for part, tables in parts.items()]
    joined = pd.concat([f for f in frames if len(f)] or [pd.DataFrame(columns=[*columns, "part"])])
    return joined[["part", *joined.columns.drop("part")]].reset_index(drop=True)


def collect(store: Store, write: bool) -> Study:
    """Summarise a folder and, if asked, write its files."""
    stores = parts_of(store)
    begun = {name: part for name, part in stores.items() if part is not None}
    parts = {name: summarise(part) for name, part in begun.items()}
    waiting = [f"The part {name} has not begun." for name in stores if name not in begun]
    doubts = [
        f"{name}: {text}" if name else text for name in parts for text in parts[name].warnings
    ]
    study = Study(
        _joined(parts, "summary", SUMMARY_COLUMNS),
        _joined(parts, "rates", RATE_COLUMNS),
        _joined(parts, "diagnostics", DIAGNOSTIC_COLUMNS),
        (*waiting, *doubts),
        sum(tables.failed for tables in parts.values()),
        sum(tables.seconds for tables in parts.values()),
        store.folder,
        {name: heading for tables in parts.values() for name, heading in tables.headings.items()},
        [environment for tables in parts.values() for environment in tables.environments],
    )
    if write:
        page = Page(f"Rate study: {store.plan['name']}")
        for warning in waiting:
            page.notice(warning)
        for name, part in begun.items():
            _add_study(page, part, parts[name], f"{name}: " if name else "")
        if "" not in parts:
            _write_overview(study, parts, store.folder)
        page.write(store.folder / "report.html")
    return study


def _write_overview(study: Study, parts: Mapping[str, Study], folder: Path) -> None:
    from gibbsvi.study.figures import draw_rates, panels_of

    _write_tables(study, folder)
    panels = [
        panel
        for name, part in parts.items()
        for panel in panels_of(part, next(iter(part.headings)), f"{name}, ")
    ]
    draw_rates(panels, folder / "rates", shared=False)


def load_study(folder: str | os.PathLike[str]) -> Study:
    """Read a result folder, finished or not. It writes nothing and runs no code from the folder."""
    return collect(open_store(folder), write=False)
