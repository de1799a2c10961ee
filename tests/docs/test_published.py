"""What the manual publishes is in the committed tables, and the scripts give those again."""

import importlib
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "studies" / "results"
DATASETS = ("binarized-mnist", "omniglot-rebuilt")


def decimals(text):
    return set(re.findall(r"\d+\.\d+", text))


def table_rows(page):
    return [line for line in (ROOT / page).read_text("utf-8").splitlines() if line.startswith("|")]


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_findings_follow_from_the_bound_tables(dataset, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "studies")
    published = RESULTS / "vae_paper" / dataset
    for table in set(published.glob("*.csv")) - {published / "findings.csv"}:
        shutil.copy(table, tmp_path)
    assert importlib.import_module("vae_paper").paper(dataset=dataset, results=tmp_path) == 0
    for table in ("findings.md", "long-runs.md"):
        assert (tmp_path / table).read_bytes() == (published / table).read_bytes()
    assert {file.name for file in tmp_path.glob("*.png")} == {"figure1.png", "figure2.png"}


def test_the_manual_gives_the_counts_of_the_random_cases():
    counts = pd.read_csv(RESULTS / "differential" / "counts.csv", index_col=0).loc["all fits"]
    page = (ROOT / "docs" / "methods.md").read_text("utf-8").partition("| Outcome | Fits |")[2]
    order = ["right", "flagged", "refused", "no reference", "wrong and converged", "cases"]
    assert re.findall(r"\| \**([\d,]+)\** \|", page) == [f"{counts[name]:,}" for name in order]


def test_the_manual_gives_the_tables_verdicts():
    mnist, omniglot = (pd.read_csv(RESULTS / "vae_paper" / d / "findings.csv") for d in DATASETS)
    rows = zip(mnist["finding"], mnist["verdict"], omniglot["verdict"], strict=True)
    assert {f"| {' | '.join(row)} |" for row in rows} <= set(table_rows("docs/results.md"))


@pytest.mark.parametrize(
    ("page", "sources"),
    [
        ("README.md", ["vae_record/*.md"]),
        ("docs/results.md", ["vae_record/*.md", "vae_paper/*/long-runs.md"]),
        ("docs/performance.md", ["benchmarks.md"]),
    ],
)
def test_the_numbers_in_a_pages_tables_are_the_committed_ones(page, sources):
    cells = [cell for row in table_rows(page) for cell in row.split("|")]
    quoted = decimals(" ".join(cell for cell in cells if re.match(r" \**\d", cell)))
    assert quoted
    tables = [file.read_text("utf-8") for pattern in sources for file in RESULTS.glob(pattern)]
    assert quoted <= decimals(" ".join(tables))
