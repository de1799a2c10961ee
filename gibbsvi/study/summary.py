"""From stored records to the tables of means, of exponents and verdicts, and of diagnostics.

A mean is over every fit with a value, converged or not, since dropping the hard data sets would
bias it. Doubts go beside the number instead: in `failed`, in a warning, and in a withheld verdict.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gibbsvi.evaluation.catalogue import METRICS
from gibbsvi.evaluation.metric import Heading
from gibbsvi.runs import Record, Store
from gibbsvi.runs.store import describe_failures
from gibbsvi.study import verdicts
from gibbsvi.study.records import CellResults, read_cell
from gibbsvi.study.revisions import corrected_since, outdated_notice
from gibbsvi.study.slopes import LogLog, slope_weights

SUMMARY_COLUMNS = [
    *("method", "lam", "n", "metric", "mean", "se", "bound", "replicates", "failed"),
    *("lam_value", "numerical_se", "reference_error", "local_exponent", "bound_name"),
]
RATE_COLUMNS = [
    *("method", "lam", "metric", "exponent", "low", "high", "conjecture", "exponent_verdict"),
    *("bound_holds", "bound_tight", "bound_exponent", "bound_ratio"),
]
DIAGNOSTIC_COLUMNS = ["method", "lam", "n", "replicates", "unconverged", "lost"]
WORST = {"ess": np.min, "r_hat": np.max, "log_normalizer_se": np.max, "gradient": np.max}
WORST |= {"quadrature_error": np.max}
TOLERATED_FAILURES = 0.05  # share of a cell's fits that may be unconverged under a verdict
SMALL_ERROR = 0.1  # of the reference sample, as a share of the mean


@dataclass(frozen=True, eq=False)
class Study:
    """The results of a rate study.

    Attributes:
        summary: the mean of each metric in each cell, as in summary.csv.
        rates: exponents and verdicts, as in rates.csv.
        diagnostics: convergence in each cell, as in diagnostics.csv.
        warnings: whatever casts doubt on the numbers.
        failed: how many fits or bounds failed outright. Unconverged fits are not among them.
        seconds: the running time of its stored tasks, summed.
        folder: where the study is stored, if it is.
        headings: how each metric is shown, the lead metric first.
        environments: the machines and versions that computed it.

    In a study of several parts, each table begins with a column `part`.
    """

    summary: pd.DataFrame = field(repr=False)
    rates: pd.DataFrame = field(repr=False)
    diagnostics: pd.DataFrame = field(repr=False)
    warnings: tuple[str, ...]
    failed: int
    seconds: float
    folder: Path | None
    headings: dict[str, Heading] = field(repr=False)
    environments: list[dict[str, Any]] = field(repr=False)


def _values(results: CellResults, metric: str) -> np.ndarray:
    return results.arrays.get(metric, np.full(results.attempted, np.nan))


def _bound(
    store: Store, cell: Mapping[str, Any], record: Record | None, metric: Heading
) -> tuple[float, str]:
    if cell["own_bound"] is not None and metric.name == store.plan["metrics"][0]:
        return cell["own_bound"], "claimed"
    known = record.values.get("bounds", {}) if record else {}
    if metric.is_tail and "excess_risk" in known:
        return min(1.0, known["excess_risk"] / cell["fit"]["radius"]), "Markov"
    if record and metric.name in known:
        return known[metric.name], record.values["name"]
    return math.nan, ""


def _reference_error(results: CellResults, metric: Heading, minimiser: Record | None) -> float:
    """The error from estimating the risk and theta*. Distances take the risk's relative error."""
    error = minimiser.values.get("error", 0.0) if minimiser else 0.0
    folds = results.arrays.get("excess_risk.folds", np.empty((0, 1)))
    folds = folds[np.isfinite(folds).all(1)]
    if len(folds) and metric.uses_risk:
        error += folds.mean(0).std(ddof=1) / math.sqrt(folds.shape[1])
    if metric.star_error == "absolute":
        return error
    values, risks = _values(results, metric.name), _values(results, "excess_risk")
    kept = np.isfinite(values + risks)
    if not error or not kept.any() or metric.star_error != "relative":
        return 0.0
    return float(values[kept].mean() * error / max(risks[kept].mean(), error))


def _summary_row(cell: Mapping[str, Any], results: CellResults, metric: str) -> dict[str, Any]:
    values = _values(results, metric)
    kept = ~np.isnan(values)  # an infinite value makes the mean infinite
    count, errors = int(kept.sum()), _values(results, f"{metric}.error")[kept]
    varies = count > 1 and np.isfinite(values[kept]).all()
    return {
        "method": cell["fit"]["method"],
        "lam": cell["lam"],
        "n": cell["fit"]["n"],
        "metric": metric,
        "mean": values[kept].mean() if count else math.nan,
        "se": (values[kept] - values[kept][0]).std(ddof=1) / math.sqrt(count)
        if varies
        else math.nan,
        "replicates": results.attempted,
        "failed": int((~(kept & results.converged)).sum()),
        "lam_value": cell["fit"]["lam"],
        "numerical_se": math.sqrt(np.square(errors).sum()) / count if count else math.nan,
    }


def _rate_row(
    plan: Mapping[str, Any], rows: list[dict[str, Any]], samples: list[np.ndarray]
) -> dict[str, Any]:
    """The exponent and verdicts of one curve. Fills in the local exponents of its rows."""
    column = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    key = {name: rows[0][name] for name in ("method", "lam", "metric")}
    curve = LogLog(list(column["n"]), [s[~np.isnan(s)] for s in samples], plan["log_power"])
    for index, row in enumerate(rows):
        row["local_exponent"] = curve.local(index).value
    exponent, margin = curve.exponent(), plan["margin"]
    rate = key | {"exponent": exponent.value, "low": exponent.low, "high": exponent.high}
    sound = all(np.isfinite(sample).all() for sample in samples)
    sound &= bool((column["failed"] <= TOLERATED_FAILURES * column["replicates"]).all())
    precise = sound and bool((column["reference_error"] <= SMALL_ERROR * column["mean"]).all())

    rate["exponent_verdict"] = "no conjecture"
    for claim in plan["conjectures"]:
        if claim.items() >= key.items():
            beta = rows[-1]["lam_value"] * rows[-1]["n"] * plan["loss_scale"]
            verdict = verdicts.exponent_verdict(curve, claim["value"], margin, beta)
            rate["conjecture"] = claim["value"]
            rate["exponent_verdict"] = verdict if precise else verdicts.INCONCLUSIVE

    bound = column["bound"]
    if np.isnan(bound).all():
        return rate | {"bound_holds": "no bound", "bound_tight": "no bound"}
    mean, se, count, slack = (column[c] for c in ("mean", "se", "replicates", "reference_error"))
    holds = verdicts.holds_verdict(mean, se, count, slack, bound)
    rate["bound_holds"] = holds if sound else verdicts.INCONCLUSIVE
    rate["bound_tight"] = verdicts.INCONCLUSIVE
    if rows[-1]["mean"] > 0:
        rate["bound_ratio"] = rows[-1]["bound"] / rows[-1]["mean"]
    if curve.defined and (bound > 0).all():
        scaled = bound / curve.x ** plan["log_power"]
        rate["bound_exponent"] = float(slope_weights(curve.x) @ np.log(scaled))
        if precise:
            rate["bound_tight"] = verdicts.tight_verdict(
                curve.x, exponent, scaled, rate["bound_ratio"], margin
            )
    return rate | ({"bound_tight": "violated"} if rate["bound_holds"] == "violated" else {})


def _diagnostic_row(cell: Mapping[str, Any], results: CellResults) -> dict[str, Any]:
    lost = ~np.isfinite(_values(results, "excess_risk"))
    row = {"method": cell["fit"]["method"], "lam": cell["lam"], "n": cell["fit"]["n"]}
    row |= {"replicates": results.attempted, "lost": int(lost.sum())}
    row["unconverged"] = int((~results.converged & ~lost).sum())
    for name, worst in WORST.items():
        values = _values(results, f"diagnostic.{name}")[~lost]
        if not np.isnan(values).all():
            row[f"worst_{name}"] = worst(values[~np.isnan(values)])
    if "diagnostic.compiled" in results.arrays:  # a share, of the fits whose records say
        row["compiled"] = np.nanmean(results.arrays["diagnostic.compiled"])
    if "diagnostic.worse_optima" in results.arrays:
        row["several_optima"] = int((results.arrays["diagnostic.worse_optima"] > 0).sum())
    return row


def _warnings(
    plan: Mapping[str, Any], summary: pd.DataFrame, diagnostics: pd.DataFrame
) -> list[str]:
    total = plan["replicates"] * len(plan["cells"])
    attempted, unconverged, lost = (int(diagnostics[c].sum()) for c in DIAGNOSTIC_COLUMNS[3:])
    found = []
    if attempted < total:
        found.append(f"The run is not finished: {attempted:,} of {total:,} fits are here.")
    if unconverged:
        found.append(
            f"{unconverged:,} of {attempted:,} fits did not converge. The means include them."
        )
    if lost:
        found.append(
            f"{lost:,} of {attempted:,} fits failed outright, by an error or a loss that was NaN. "
            "The means are over the rest, and their curves get no verdict."
        )
    rough = summary[summary["reference_error"] > SMALL_ERROR * summary["mean"].clip(lower=0)]
    if len(rough):
        row = rough.iloc[0]
        found.append(
            f"The error in the risk or its minimum is not small against the {row['metric']}: "
            f"{row['reference_error']:.2g} against {row['mean']:.2g} at n = {row['n']:,}. If the "
            "risk is estimated, give excess_risk or theta_star, or raise reference_size. If you "
            "gave excess_risk, its minimum must be 0."
        )
    for metric in summary.loc[np.isinf(summary["mean"].astype(float)), "metric"].unique():
        found.append(f"The {metric} is infinite on some data sets, and so is its mean.")
    if summary.groupby("metric")["failed"].sum().gt(unconverged + lost).any():
        found.append("A metric is NaN for some fits that converged. They count as failed.")
    if (summary.loc[summary["metric"] == "excess_risk", "mean"] < 0).any():
        found.append("An excess risk is negative, so the θ* in use is not the risk's minimiser.")
    return found


def summarise(store: Store) -> Study:
    plan = store.plan
    headings = [Heading(**stored) for stored in plan.get("headings", ())]
    headings = headings or [METRICS[name] for name in plan["metrics"]]  # of the first release
    minimiser = store.get(plan["minimiser"]) if plan["minimiser"] else None
    summary, rates, diagnostics, bounds_pending = [], [], [], 0
    records = {str(minimiser.spec): minimiser} if minimiser else {}
    for _, group in itertools.groupby(
        plan["cells"], lambda cell: (cell["fit"]["method"], cell["lam"])
    ):
        cells = [
            (c, read_cell(store, c), store.get(c["bound"]) if c["bound"] else None) for c in group
        ]
        for cell, results, bound in cells:
            diagnostics.append(_diagnostic_row(cell, results))
            bounds_pending += cell["bound"] is not None and bound is None
            records |= {str(r.spec): r for r in [*results.records, bound] if r is not None}
        for metric in headings:
            rows, samples = [], []
            for cell, results, bound in cells:
                if metric.name in results.arrays or (results.attempted and not results.arrays):
                    row = _summary_row(cell, results, metric.name)
                    row["bound"], row["bound_name"] = _bound(store, cell, bound, metric)
                    row["reference_error"] = _reference_error(results, metric, minimiser)
                    rows.append(row)
                    samples.append(_values(results, metric.name))
            summary += rows
            if rows and metric.nominal is None:
                rates.append(_rate_row(plan, rows, samples))

    extra = {name for row in diagnostics for name in row} - set(DIAGNOSTIC_COLUMNS)
    last = sorted(extra, key=lambda name: (name == "compiled", name))  # released columns stay put
    means = pd.DataFrame(summary, columns=SUMMARY_COLUMNS)
    checks = pd.DataFrame(diagnostics, columns=DIAGNOSTIC_COLUMNS + last)
    failures = [record for record in records.values() if record.status == "failed"]
    doubts = _warnings(plan, means, checks) + [line.strip() for line in describe_failures(failures)]
    if corrected := corrected_since(store):
        doubts.insert(0, outdated_notice(corrected))
    if bounds_pending:
        doubts.append(f"The bounds of {bounds_pending:,} cells have not been computed yet.")
    environments = {str(record.environment): record.environment for record in records.values()}
    return Study(
        means,
        pd.DataFrame(rates, columns=RATE_COLUMNS),
        checks,
        tuple(doubts),
        int(checks["lost"].sum()) + sum(record.spec["task"] != "fit" for record in failures),
        sum(record.seconds for record in records.values()),
        store.folder,
        {metric.name: metric for metric in headings},
        list(environments.values()),
    )
