"""Rows that differ only by seed, as mean ± standard deviation.

That shows how much a result depends on the seed. It is no certificate: each row may fail with
its own δ, and the mean belongs to no network.
"""

import re
import statistics

import pandas as pd

from vae_certificates.experiment.settings import KEYS
from vae_certificates.reporting import wording
from vae_certificates.reporting.wording import Row

CAVEAT = "Mean ± sd over seeds, which is not itself a certificate."
_SEEDS = ("seed", "split_seed")
_IN_A_LABEL = re.compile(r", (split )?seed \d+")
_COLUMNS = {"certificates": "certificate_nats", "bound set": "empirical_nats", "test": "test_nats"}


def seed_table(table: pd.DataFrame) -> pd.DataFrame:
    """For rows of one loss. A seed that has no certificate is counted, as in "2 of 3"."""
    shared = [name for name in (*KEYS, "data_digest") if name in table and name not in _SEEDS]
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in table[table["row"] == "model"].to_dict("records"):
        row["model"] = _IN_A_LABEL.sub("", row["model"])
        groups.setdefault((row["model"], *(str(row[name]) for name in shared)), []).append(row)
    summaries = []
    for rows in groups.values():
        done = [row for row in rows if row["status"] == "done"]
        if len({str([row.get(name) for name in _SEEDS]) for row in done}) > 1:
            count = str(len(rows)) if len(done) == len(rows) else f"{len(done)} of {len(rows)}"
            names = {"model": rows[0]["model"], "bound": rows[0]["bound"], "seeds": count}
            summaries.append(names | {k: _spread(done, name) for k, name in _COLUMNS.items()})
    return pd.DataFrame(summaries)


def _spread(rows: list[Row], name: str) -> str:
    values, decimals = [wording.value(row, name) for row in rows], wording.decimals_of(rows[0])
    if any(map(pd.isna, values)):
        return ""
    figures = statistics.fmean(values), statistics.stdev(values)
    return " ± ".join(wording.number(each, decimals) for each in figures)
