"""The two findings that rest on over-fitting, with the few long trainings that decide them.

The rules were set before any run. A model matches the β-VAE if its test loss is within the
findings' 5%, both at full length. That is asked of the β-VAE's last checkpoint and of its best: a
match with the last alone needs an over-trained baseline. Dropout is judged by the finding's own
rule, and only if the prior without dropout at the smallest β over-fits: its test curve, as means of
five points, ends over 1 nat above its lowest.

Dropout acts on the prior, but the posterior takes most of the time. So a `short` run keeps the
prior's length and cuts the posterior's to 4%. That is too few steps for the findings' own verdicts.
Its rows and verdicts say that they are of a short posterior, and they need a prior of full length.
"""

import math
from dataclasses import replace

import pandas as pd
from vae_findings import COLUMNS, COMPARABLE, FINDINGS, PAPER_STEPS, certified_models, verdict_on
from vae_readings import Config, Study, baseline_of, folder_of, grid_of, models_of

from gibbsvi.bounds import format_up
from gibbsvi.report import write_table

OVERFITS, SMOOTHING = 1.0, 5  # nats; points of a curve
SHORT, SHORTENED = 0.04, "with a short posterior"
DROPOUT = FINDINGS[7]
LAST, BEST = "β-VAE, last checkpoint", "β-VAE, best checkpoint"
PRIORS: dict[str, Config] = {
    f"prior, dropout {rate:g}": {"dropout": rate, "posterior_steps": 0} for rate in (0, 0.1, 0.3)
}
POSTERIORS: dict[str, Config] = {
    "attenuated quadratic posterior, dropout 0.3": {
        "dropout": 0.3,
        "objective": "quadratic",
        "attenuation": 1e-4,
    },
    "Figure 1's posterior, dropout 0.3": {"dropout": 0.3},
}


def match_summary(table: pd.DataFrame, reading: str) -> pd.DataFrame:
    """Each model's losses, and whether it matches the β-VAE. A lone prior is tested at μ."""
    models = certified_models(table, reading).set_index("name")
    models["test"] = models["test"].mask(models.index.isin(PRIORS), models["unperturbed_test_nats"])
    rows = []
    shortened = [each for name in POSTERIORS if (each := f"{name}, short") in models.index]
    for name in (LAST, BEST, *PRIORS, *POSTERIORS, *shortened):
        row = {"model": name, "steps": models["status"].get(name, "pending")}
        if row["steps"] == "done":
            model = models.loc[name]
            row |= {
                "steps": f"{model['steps']:,}",
                "train at μ": f"{model['unperturbed_train_nats']:.2f}",
                "test at μ": f"{model['unperturbed_test_nats']:.2f}",
                "test, sampled": "" if model["baseline"] else f"{model['sampled_test_nats']:.2f}",
                "kl certificate": "vacuous"
                if model["vacuous"]
                else format_up(model["certificate_nats"]),
            }
            for column, rival in (("matches the last", LAST), ("matches the best", BEST)):
                if not model["baseline"] and models["status"].get(rival) == "done":
                    close = model["test"] <= COMPARABLE * models["test"][rival]
                    whole = models["steps"][LAST] >= PAPER_STEPS  # all rows share one budget
                    row[column] = ("yes" if close else "no") if whole else "too few steps"
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def _add_to_match(
    study: Study, reading: str, name: str, part: Config, scaled: bool = True
) -> pd.DataFrame:
    """Run one model, and enter it in the table beside those of earlier commands."""
    stem = study.table(f"match-{reading}")
    config = models_of(reading, study.dataset, study.budget, {"beta": 0.1} | part)
    rows = study.run(config if scaled else config | {"budget": 1}, folder_of(reading))
    rows = rows.query("row == 'model'").assign(name=name, objective=rows.get("objective", "none"))
    file = stem.with_name(f"{stem.name}.csv")
    earlier = [pd.read_csv(file).query("name != @name")] if file.exists() else []
    table = pd.concat([*earlier, rows], ignore_index=True)
    write_table(table, stem, formats=("csv",))
    write_table(match_summary(table, reading), stem, formats=("md", "tex"))
    return rows


def baseline(study: Study, reading: str) -> pd.DataFrame:
    """The β-VAE to its end, then again to the lowest point of its test curve.

    At a constant step size the second is the start of the first. The curve is of 500 test images,
    so choosing on it flatters the best checkpoint a little.
    """
    part = baseline_of(reading, study.dataset, study.budget)
    last = _add_to_match(study, reading, LAST, part)
    if (last["status"] != "done").any():
        return last
    curve = study.test_curve(folder_of(reading), last["folder"].iloc[0])
    write_table(curve.reset_index(), study.table(f"baseline-curve-{reading}"), formats=("csv",))
    steps = {"prior_steps": 0, "posterior_steps": int(curve.idxmin())}
    return _add_to_match(study, reading, BEST, part | steps, scaled=False)


def priors(study: Study, reading: str) -> pd.DataFrame:
    return pd.concat(_add_to_match(study, reading, *each) for each in PRIORS.items())


def _shortened(grid: Config) -> Config:
    return {"posterior_steps": math.ceil(SHORT * grid["posterior_steps"])}


def posteriors(study: Study, reading: str, short: bool = False) -> pd.DataFrame:
    length = _shortened(grid_of(reading, study.dataset, study.budget)) if short else {}
    return pd.concat(
        _add_to_match(study, reading, name + ", short" * short, part | length)
        for name, part in POSTERIORS.items()
    )


def rise_of(curve: pd.Series) -> float:
    """How far a test curve ends above its lowest."""
    smooth = curve.rolling(min(SMOOTHING, len(curve))).mean()
    return float(smooth.iloc[-1] - smooth.min())


def dropout_verdict(table: pd.DataFrame, reading: str, rise: float, short: bool) -> dict[str, str]:
    """The finding's row, given the `rise` of the prior that should over-fit."""
    finding = DROPOUT
    if short:
        full = grid_of(reading, table["dataset"].iloc[0], 1)
        steps = full["prior_steps"] + _shortened(full)["posterior_steps"]
        finding = replace(DROPOUT, needs_steps=steps)
    row = dict(zip(COLUMNS, verdict_on(finding, table, reading), strict=True))
    if (table["status"] == "done").all():
        row["numbers"] += f"; without it the prior's test curve ends {rise:.2f} above its lowest"
    if "reproduced" in row["verdict"] and rise <= OVERFITS:
        row["verdict"] = "not testable: no over-fitting"
    elif "reproduced" in row["verdict"] and short:
        row["verdict"] += f", {SHORTENED}"
    return row


def dropout(study: Study, reading: str, short: bool = False) -> pd.DataFrame:
    """Figure 1's model at the grid's smallest and largest β, with and without dropout."""
    name, folder = f"dropout-{reading}" + "-short" * short, folder_of(reading)
    part = {"beta": [0.03, 3], "dropout": [0, 0.3]}
    if short:
        part |= _shortened(grid_of(reading, study.dataset, study.budget))
    table = study.run(models_of(reading, study.dataset, study.budget, part), folder)
    rise = math.nan
    if (table["status"] == "done").all():
        models = table.query("row == 'model'").drop_duplicates("folder").to_dict("records")
        curves = pd.DataFrame(
            {
                f"beta {m['beta']:g}, dropout {m['dropout']:g}": study.test_curve(
                    folder, m["folder"], "prior"
                )
                for m in models
            }
        )
        write_table(curves.reset_index(), study.table(f"{name}-curves"), formats=("csv",))
        rise = rise_of(curves["beta 0.03, dropout 0"])
    row = dropout_verdict(table, reading, rise, short)
    write_table(table, study.table(name), formats=("csv",))
    write_table(pd.DataFrame([row]), study.table(name), formats=("md", "tex"))
    return table
