"""A study's tables as people read them: in a terminal, in a notebook and on its page."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import pandas as pd

from gibbsvi.evaluation.metric import Heading
from gibbsvi.report.cells import Cells

MOST_ROWS, MOST_REMARKS = 24, 8
Tables = Sequence[tuple[str, pd.DataFrame]]


def _number(value: float) -> str:
    return f"{value:.3f}" if math.isfinite(value) else ""


def readable_rates(rates: pd.DataFrame) -> pd.DataFrame:
    shown = rates.loc[:, :"exponent"].copy()  # type: ignore[misc]
    shown["exponent"] = rates["exponent"].map(_number)
    shown["95% interval"] = [
        f"{low:.3f} to {high:.3f}" if math.isfinite(high - low) else ""
        for low, high in zip(rates["low"], rates["high"], strict=True)
    ]
    if "bound_holds" not in rates:  # it is against a swept name
        return shown.assign(failed=rates["failed"])
    shown["conjecture"] = rates["conjecture"].map(_number)
    shown["verdict"] = rates["exponent_verdict"]
    shown["bound"] = rates["bound_holds"]
    shown["tightness"] = rates["bound_tight"].replace({"no bound": "", "violated": ""})
    return shown


def readable_verdicts(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Of the curves that have several bounds. The table of rates says all about the others."""
    if verdicts.empty:
        return verdicts
    shown = verdicts.loc[:, :"metric"].copy()  # type: ignore[misc]
    several = shown.duplicated(keep=False)
    shown["bound"], shown["verdict"] = verdicts["bound_name"], verdicts["bound_holds"]
    shown["tightness"] = verdicts["bound_tight"].replace({"violated": ""})
    shown["its exponent"] = verdicts["bound_exponent"].map(_number)
    shown["over the mean"] = [f"{r:.3g}" if r > 0 else "" for r in verdicts["bound_ratio"]]
    shown = shown[several]
    return shown.drop(columns="metric") if shown["metric"].nunique() == 1 else shown


def lead_tables(
    summary: pd.DataFrame, rates: pd.DataFrame, headings: Mapping[str, Heading]
) -> Tables:
    """The lead metric of each part, as means and as exponents, with their titles."""
    parts = summary["part"] if "part" in summary else summary["n"] * 0
    lead = summary[summary["metric"] == summary.groupby(parts)["metric"].transform("first")]
    keys = [name for name in ("part", "metric") if name in lead]
    rates = readable_rates(rates.merge(lead[keys].drop_duplicates(), on=keys))
    if "part" in lead:
        return [("Exponents and verdicts", rates)]
    titles = (
        headings[name].description if name in headings else name for name in lead["metric"].unique()
    )
    return [
        ("Mean " + ", ".join(titles), lead.loc[:, :"failed"].drop(columns="metric")),  # type: ignore[misc]
        ("Exponents and verdicts", rates.drop(columns="metric")),
    ]


def _shortened(title: str, table: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Without its empty columns, and its rows past a screenful."""
    cells = Cells.of(table.head(MOST_ROWS))
    text = pd.DataFrame(cells.rows, columns=cells.header)
    more = f" (the first {MOST_ROWS} of {len(table):,} rows)" if len(table) > MOST_ROWS else ""
    return title + more, text.loc[:, (text != "").any()]


def _few(remarks: Sequence[str]) -> list[str]:
    more = len(remarks) - MOST_REMARKS
    return [*remarks[:MOST_REMARKS], *[f"And {more} more, in warnings and notes."] * (more > 0)]


def as_text(head: str, tables: Tables, remarks: Sequence[str]) -> str:
    short = [_shortened(title, table) for title, table in tables if len(table)]
    blocks = [f"{title}\n{table.to_string(index=False)}" for title, table in short]
    return "\n\n".join([head, *blocks, "\n".join(_few(remarks))]).rstrip()


def as_html(head: str, tables: Tables, remarks: Sequence[str]) -> str:
    short = [_shortened(title, table) for title, table in tables if len(table)]
    blocks = [
        f"<p><b>{escape(title)}</b></p>{table.to_html(index=False)}" for title, table in short
    ]
    lines = [f"<p>{escape(text)}</p>" for text in _few(remarks)]
    # A notebook would set what stands between two $ as a formula.
    start = '<div class="tex2jax_ignore mathjax_ignore">'
    return "\n".join([start, f"<p>{escape(head)}</p>", *blocks, *lines, "</div>"])
