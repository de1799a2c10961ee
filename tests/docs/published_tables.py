"""Reading the committed tables in studies/results."""

import re
from functools import cache
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "studies" / "results"
DATASETS = ("binarized-mnist", "omniglot-rebuilt")


@cache
def table(file):
    return pd.read_csv(RESULTS / file)


def select(file, **values):
    rows = table(file)
    for column, value in values.items():
        rows = rows[rows[column] == value]
    return rows


def find(file, **values):
    """The one row of a CSV that has these values."""
    rows = select(file, **values)
    assert len(rows) == 1, f"{file} has {len(rows)} rows with {values}"
    return rows.iloc[0]


def bench(benchmark, figure):
    """The numbers of a benchmark's figure: for a time or a ratio, the median and its range."""
    value = find("benchmarks.csv", benchmark=benchmark, figure=figure)["value"]
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", value)]
