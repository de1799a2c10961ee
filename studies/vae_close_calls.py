"""A finding under three seeds: each seed's verdict, and an interval for the effect it turns on.

The rule, set before any run: a finding is reproduced if every seed reproduces it, and not
reproduced if none does. Otherwise it depends on the seed. The seeds share the split of the images.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import pandas as pd
from scipy import stats
from vae_findings import (
    BETA_VAE,
    CERTIFIED,
    FINDINGS,
    LEARNT,
    PAPER_SIGMA,
    certified_models,
    in_the_papers_words,
    pairs_of,
    verdict_on,
)
from vae_readings import Config, Study, grid_of

from gibbsvi.report import write_table
from vae_certificates.training import PRIOR_OBJECTIVES

SEEDS = (0, 1, 2)
LEFT_OUT: Config = {"prior": "beta-vae", "dropout": 0, "attenuation": 1, "sigma": PAPER_SIGMA}


def _dropout_effect(models: pd.DataFrame) -> float:
    changes = pairs_of(models, "dropout", models["dropout"].max(), 0).groupby("beta")["test"].mean()
    return changes.iloc[0] - changes.iloc[-1]


def _sigma_effect(models: pd.DataFrame) -> float:
    usual, certificates = models["sigma"] == PAPER_SIGMA, models["certificate_nats"]
    return certificates[usual].min() - certificates[~usual].min()


def _lowest(models: pd.DataFrame, query: str) -> float:
    return models.query(query)["test"].min()


# For each of the FINDINGS, the number in nats that comes nearest to deciding it.
EFFECTS: list[tuple[str, Callable[[pd.DataFrame], float]]] = [
    ("the highest PAC-Bayes certificate", lambda m: m.query(CERTIFIED)["certificate_nats"].max()),
    (
        "mean gap, PAC-Bayes less β-VAE",
        lambda m: m.query(LEARNT)["gap"].mean() - m.query(BETA_VAE)["gap"].mean(),
    ),
    (
        "best test loss, Figure 1 less β-VAE",
        lambda m: _lowest(m, f"{CERTIFIED} and dropout > 0") - _lowest(m, BETA_VAE),
    ),
    (
        "median change in test loss with attenuation",
        lambda m: pairs_of(m, "attenuation", 1e-4, 1)["test"].median(),
    ),
    (
        "mean gap, quadratic less McAllester",
        lambda m: pairs_of(m, "objective", "quadratic", "McAllester")["gap"].mean(),
    ),
    (
        "best test loss, the worse data-free prior less a learnt one",
        lambda m: m.groupby("prior")["test"].min()[["zero", "random"]].max() - _lowest(m, LEARNT),
    ),
    (
        "mean gap, the largest β less 0.1",
        lambda m: pairs_of(m, "beta", m["beta"].max(), 0.1)["gap"].mean(),
    ),
    ("dropout's change in test loss, smallest β less largest", _dropout_effect),
    ("certificate, σ = 0.01 less the best other pair", _sigma_effect),
]


def _models_in(config: Config) -> Iterator[Config]:
    """Each model of a grid: one value from each list, over the settings that all parts share."""
    shared = {name: value for name, value in config.items() if name not in ("grid", "budget")}
    for part in config["grid"]:
        table = shared | part
        axes = {k: v for k, v in table.items() if isinstance(v, list) and k != "bound"}
        for values in itertools.product(*axes.values()):
            yield table | dict(zip(axes, values, strict=True))


def _as_in_the_table(model: Config) -> Config:
    """What the findings' queries would read in this model's row of bounds.csv."""
    row = LEFT_OUT | model
    sigmas = {row.get(f"sigma_{part}", row["sigma"]) for part in ("encoder", "decoder")}
    sigma = sigmas.pop() if len(sigmas) == 1 else math.nan
    return row | {"baseline": row["objective"] in PRIOR_OBJECTIVES, "sigma": sigma}


def models_for(number: int, config: Config, reading: str) -> Config:
    """The models of the grid that a finding, numbered from 1, looks at, under each seed."""
    models = list(_models_in(config))
    planned = pd.DataFrame(map(_as_in_the_table, models))
    wanted = in_the_papers_words(planned, reading).query(FINDINGS[number - 1].models)
    grid = [models[i] | {"seed": seed, "order": seed} for seed in SEEDS for i in wanted.index]
    return {"budget": config.get("budget", 1), "grid": grid}


def summary(table: pd.DataFrame, number: int, reading: str) -> dict[str, str]:
    finding, (name, effect) = FINDINGS[number - 1], EFFECTS[number - 1]
    parts = [part for _, part in table.groupby("seed")]
    verdicts = [verdict_on(finding, part, reading)[1] for part in parts]
    undecided = (each for each in verdicts if "reproduced" not in each)
    agreed = verdicts[0] if len(set(verdicts)) == 1 else "depends on the seed"
    row = {"finding": finding.statement, "verdict": next(undecided, agreed)}
    row["seeds that reproduce it"] = f"{verdicts.count('reproduced')} of {len(parts)}"
    models = [certified_models(part, reading).query(finding.models) for part in parts]
    if all((each["status"] == "done").all() for each in models):
        values = pd.Series([effect(each) for each in models])
        mean, half = values.mean(), stats.t.ppf(0.975, len(values) - 1) * values.sem()
        row |= {"effect": name, "nats": f"{mean:+.2f}"}
        row["95% interval"] = f"{mean - half:+.2f} to {mean + half:+.2f}"
    return row


def seeds(study: Study, reading: str, numbers: Sequence[int]) -> pd.DataFrame:
    """One finding at a time, each with tables of its own."""
    config = grid_of(reading, study.dataset, study.budget)
    tables = []
    for number in numbers:
        tables.append(study.run(models_for(number, config, reading), f"seeds-{reading}"))
        stem = study.table(f"seeds-{reading}-finding-{number}")
        write_table(tables[-1], stem, formats=("csv",))
        write_table(
            pd.DataFrame([summary(tables[-1], number, reading)]), stem, formats=("md", "tex")
        )
    return pd.concat(tables)
