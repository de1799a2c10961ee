"""The core of the paper's grid: 20 of its 74 models, for those who cannot train all at full length.

The models were chosen before any was run at that length, and the rules are those of the whole grid.
They judge the first eight findings. The ninth needs the sweep over σ, which is 15 more.
Fewer pairs can turn a close call, so its verdicts say that they are of the core.

The authors train a PAC-Bayes model half as long again as a β-VAE, and the paper's text does not.
With `same_steps` it takes the β-VAE's steps, so that two readings differ in their settings alone.
"""

import pandas as pd
from vae_findings import COLUMNS, FINDINGS, judge, verdict_on
from vae_paper_figures import draw_figures
from vae_readings import Config, Study, folder_of, grid_of, models_of

from gibbsvi.report import write_table
from vae_certificates.reporting import write_tables

BETAS = [0.03, 0.1, 3]  # the grid's smallest, the paper's best and the grid's largest
JUDGED = 8
STAGES = ("prior_steps", "posterior_steps")


def core_of(reading: str, dataset: str, budget: float, same_steps: bool = False) -> Config:
    """Every β-VAE; and of the PAC-Bayes models, what each finding compares."""
    grid = grid_of(reading, dataset, budget)
    parts = grid["grid"]
    baselines = next(part for part in parts if part["objective"] == "beta-vae")
    free, dropping = (part for part in parts if "prior" in part)
    learnt: Config = {"beta": BETAS}
    if same_steps:
        total, own = (sum(each[stage] for stage in STAGES) for each in (grid | baselines, grid))
        learnt |= {stage: grid[stage] * total // own for stage in STAGES}
        free, dropping = (part | {"posterior_steps": total} for part in (free, dropping))
    attenuated = learnt | {"dropout": 0.3, "attenuation": 1e-4}
    chosen = [
        baselines,
        learnt | {"dropout": [0.3, 0]},
        attenuated,
        attenuated | {"objective": "quadratic"},
        free | {"objective": "quadratic", "attenuation": 1e-4},
        dropping,
    ]
    return models_of(reading, dataset, budget, *(part | {"order": 0} for part in chosen))


def core(study: Study, reading: str, same_steps: bool = False) -> pd.DataFrame:
    table = study.run(core_of(reading, study.dataset, study.budget, same_steps), folder_of(reading))
    folder = study.table(f"core-{reading}" + "-same-steps" * same_steps)
    write_tables(table, folder / "grid")
    draw_figures(table, folder, reading)
    findings = judge(table, reading=reading).head(JUDGED)
    findings["verdict"] = findings["verdict"].str.replace("reproduced", "reproduced, on the core")
    write_table(findings, folder / "findings")
    return table


def sigma(study: Study, reading: str) -> pd.DataFrame:
    """The grid's sweep, which shares its prior and one model with the core."""
    parts = grid_of(reading, study.dataset, study.budget)["grid"]
    sweep = [part | {"order": 0} for part in parts if "sigma_encoder" in part]
    table = study.run(models_of(reading, study.dataset, study.budget, *sweep), folder_of(reading))
    folder = study.table(f"sigma-{reading}")
    write_tables(table, folder / "grid")
    row = verdict_on(FINDINGS[JUDGED], table, reading)
    write_table(pd.DataFrame([row], columns=COLUMNS), folder / "findings")
    return table
