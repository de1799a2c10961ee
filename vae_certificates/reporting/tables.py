"""The bound table and the itemised certificates as people read them. Bounds round upward."""

import math
from typing import Any

import pandas as pd

from gibbsvi.bounds import format_up
from gibbsvi.report import print_table, write_table
from gibbsvi.runs.console import printable
from vae_certificates.certification.claims import BOUNDS
from vae_certificates.reporting.results import Results, likelihood_of, same_loss

Row = dict[Any, Any]
_ITEMISED_IN_TERMINAL = 3


def _loss(value: Any, decimals: int = 2) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.{decimals}f}" if abs(value) < 1e7 else f"{value:.2e}"


def _delta(value: float) -> str:
    """A failure probability to three significant digits, rounded upward."""
    return f"{float(format_up(value, 2 - math.floor(math.log10(value)))):g}"


def _scope(row: Row) -> str:
    if row["row"] == "best":
        return f"{row['valid_for']}: δ = {_delta(row['delta_in_all'])}"
    return "this row alone"


def _name(row: Row) -> str:
    return f"best: {row['model']}" if row["row"] == "best" else row["model"]


def _data(row: Row) -> str:
    kind = {"as given": "binary", "none": "grey"}.get(row["binarisation"], row["binarisation"])
    distinct = ", distinct images" if row["copies_left_out"] else ""
    return f"{row['dataset']} ({kind}{distinct}{likelihood_of(row)})"


def _complexity(row: Row) -> str:
    return f"{BOUNDS[row['bound']].complexity_name} = {_loss(row['complexity'])}"


def _bound_row(row: Row) -> dict[str, str]:
    done = row["status"] == "done"
    return {
        "model": _name(row),
        "bound": row["bound"],
        "certificate": format_up(row["certificate_nats"]) if done else "",
        "bound set": _loss(row["empirical_nats"]),
        "train": _loss(row["train_nats"]),
        "test": _loss(row["test_nats"]),
        "test at μ": _loss(row["unperturbed_test_nats"]),
        "test, sampled": _loss(row["sampled_test_nats"]),
        "vacuous": ("yes" if row["vacuous"] else "no") if done else "",
        "beats constant": ("yes" if row["beats_constant_decoder"] else "no") if done else "",
        "prior hold-out": format_up(row["prior_holdout_nats"]) if done else "",
        "rate": _loss(row["rate_nats"], 1),
        "steps": f"{row['steps']:,}",
        "n": f"{row['n']:,}",
        "δ": _delta(row["delta"]),
        "valid for": _scope(row) if done else row["status"],
        "data": _data(row),
    }


def bound_table(table: pd.DataFrame) -> pd.DataFrame:
    """Rows of bounds.csv as text, followed by each data set's constant decoder."""
    rows = [_bound_row(row) for row in table.to_dict("records")]
    done = table[table["status"] == "done"]
    for row in done.drop_duplicates([*same_loss(done), "p_min"]).to_dict("records"):
        loss = _loss(row["constant_decoder_nats"])
        name = "constant decoder" + (f", {row['dataset']}" if done["dataset"].nunique() > 1 else "")
        rows.append({"model": name + likelihood_of(row), "train": loss, "data": _data(row)})
    return pd.DataFrame(rows)


def titled_table(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """`bound_table` and a title, which takes over the data column if all rows share their data."""
    text = bound_table(table)
    if text["data"].nunique() > 1:
        return text, "Nats per image"
    return text.drop(columns="data"), f"Nats per image on {text['data'][0]}"


def terms_table(table: pd.DataFrame) -> pd.DataFrame:
    """Each certificate as the sum of its terms."""
    return pd.DataFrame(
        {
            "model": _name(row),
            "bound": row["bound"],
            "bound set": _loss(row["empirical_nats"]),
            "+ sampling": _loss(row["sampling_nats"]),
            "+ complexity": _loss(row["complexity_nats"]),
            "≤ certificate": format_up(row["certificate_nats"]),
            "complexity from": _complexity(row),
            "certifies": row["certifies"],
        }
        for row in table[table["status"] == "done"].to_dict("records")
    )


def failure_table(results: Results) -> pd.DataFrame:
    failed = results.table[results.table["status"] == "failed"].drop_duplicates("folder")
    return failed[["model", "error"]].rename(columns={"error": "cause"})


def write_tables(table: pd.DataFrame, stem: Any) -> None:
    """STEM.csv with every digit and field, and STEM.md and STEM.tex for readers."""
    write_table(table, stem, formats=("csv",))
    write_table(bound_table(table), stem, formats=("md", "tex"))


def headline_rows(results: Results) -> list[Row]:
    """The best rows, or the only certificate."""
    done = results.table[results.table["status"] == "done"]
    return (done[done["row"] == "best"] if results.tried > 1 else done).to_dict("records")


def headline(row: Row) -> str:
    """What a row certifies, in a sentence."""
    chance = _delta(row["delta_in_all"])
    return (
        f"{_data(row)}: with probability at least 1 - {chance}, the {row['certifies']} of "
        f'"{row["model"]}" has an expected loss of at most {format_up(row["certificate_nats"])} '
        f"nats per image. The constant decoder's loss is {_loss(row['constant_decoder_nats'])}."
    )


def _itemised(row: Row) -> str:
    items = [
        (_loss(row["empirical_nats"]), f"loss on the bound set, n = {row['n']:,}"),
        (f"+ {_loss(row['sampling_nats'])}", f"sampling, at δ = {_delta(row['delta'])}"),
        (f"+ {_loss(row['complexity_nats'])}", f"complexity, from the {_complexity(row)}"),
        (f"≤ {format_up(row['certificate_nats'])}", f"certificate, valid for {_scope(row)}"),
    ]
    lines = [f"{value.replace('+ -', '- '):>12}  {meaning}" for value, meaning in items]
    return "\n".join([f"\n{_name(row)}; {row['bound']} bound", *lines, f"{'':>14}{row['folder']}"])


def print_results(results: Results) -> None:
    """The terminal's view: the table, the headline certificates term by term, and the notices."""
    print_table(*titled_table(results.table))
    lines = [_itemised(row) for row in headline_rows(results)[:_ITEMISED_IN_TERMINAL]]
    lines += ["", *results.notices]
    lines += [f"Failed: {name}: {cause}" for name, cause in failure_table(results).to_numpy()]
    lines.append(f"\nReport: {results.store.folder / 'report.html'}")
    print(printable("\n".join(lines)))
