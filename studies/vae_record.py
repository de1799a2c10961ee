"""The record certificates, the trials that chose their settings, and where the gain comes from.

    python studies/vae_record.py [PART ...] [--data-dir DIR] [--out DIR] [--results DIR]

trials    short trainings, scored on a held-out tenth of the PRIOR's images
mnist     the preset record-mnist
omniglot  the preset record-omniglot
ablation  from the paper's recipe to the record's, one change at a time, at a short budget
baseline  a plain beta-VAE on all the training images, with the record's shifts and budget

Only the trials informed the presets, and they see no bound or test image, so each record spends
its whole delta on one model. The ablation and the baseline do see them, and choose nothing.
Running a part again resumes it. Weights stay under --out; tables go to --results.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import vae_certificates
from gibbsvi.report import print_table, write_table
from gibbsvi.runs import Execution, RunError, digest, say
from vae_certificates.data import load_dataset, split_indices
from vae_certificates.likelihoods import Bernoulli
from vae_certificates.model import VAE, build_vae, clamped_normal_weights, rate
from vae_certificates.reporting import bound_table, write_tables
from vae_certificates.training import Recipe, train

SHORT_STEPS = 10_000
LATENTS = 50
FITTED_SHARE = 0.9  # of the prior's images; the trials are scored on the rest
FIRST_TRIAL: dict[str, Any] = {"beta": 0.1, "decay": "cosine", "shift": 1}
TRIALS: list[tuple[str, dict[str, Any]]] = [  # the initial weights, and changes to the recipe
    ("uniform", {"clamp": "none"}),
    ("uniform", {"clamp": "leaky"}),
    ("uniform", {"clamp": "hard"}),
    ("uniform", {"clamp": "leaky", "shift_probability": 0.5}),
    ("uniform", {"clamp": "leaky", "learning_rate": 0.002}),
    ("clamped-normal", {"clamp": "none"}),
]


@dataclass(frozen=True)
class Study:
    """Where the data is, where the work goes, and how much of it to do."""

    data_dir: Path | None
    out: Path
    results: Path
    budget: float
    execution: Execution

    def certify(self, settings: dict[str, Any], name: str) -> pd.DataFrame:
        """One model's row of bounds.csv, after `verify` has recomputed its certificate."""
        folder = self.out / name
        table = vae_certificates.run(
            settings, folder, data_dir=self.data_dir, budget=self.budget, execution=self.execution
        )
        rows = table[table["row"] == "model"]
        (row,) = rows.to_dict("records")
        if row["status"] != "done":
            raise RunError(f"{name} has no certificate: {row['error']}")
        verification = vae_certificates.verify(folder / row["folder"], data_dir=self.data_dir)
        if not verification:
            raise RunError(f"The certificate of {name} does not verify: {verification.problems}")
        return rows


def preset(name: str) -> dict[str, Any]:
    return vae_certificates.read_preset(f"record-{name}")


@torch.no_grad()
def score(vae: VAE, images: np.ndarray, p_min: float) -> tuple[np.ndarray, float]:
    """Each image's clamped loss, and the mean rate. Every trial gets the same latent noise."""
    stream, losses, rates = np.random.RandomState(np.random.PCG64(0)), [], []
    for x in torch.tensor(images).split(500):
        noise = torch.from_numpy(stream.standard_normal((len(x), LATENTS))).float()
        logits, mean, log_sd, _ = (each.double() for each in vae.eval()(x, noise))
        losses.append(Bernoulli(p_min).loss(logits, x))
        rates.append(rate(mean, log_sd))
    return torch.cat(losses).numpy(), torch.cat(rates).mean().item()


def trials(study: Study) -> None:
    settings, device = preset("mnist"), study.execution.device
    data = load_dataset(settings["dataset"], study.data_dir)
    prior, _ = split_indices(len(data.train), settings["prior_fraction"])
    fitted, held_out = (data.train[prior[p]] for p in split_indices(len(prior), FITTED_SHARE))
    rows = []
    for start, change in TRIALS:
        say(f"Trial: {start} start, {change}")
        recipe = Recipe(steps=max(1, round(SHORT_STEPS * study.budget)), **FIRST_TRIAL | change)
        vae = build_vae(data.shape, latents=LATENTS)
        folder = study.out / "trials" / digest([start, recipe.identity()])[:12]
        if start == "clamped-normal":
            vae.load_state_dict(clamped_normal_weights(vae, seed=0))
        trained = train(vae, fitted, recipe, shape=data.shape, device=device, checkpoint=folder)
        vae.load_state_dict(trained.weights)
        losses, mean_rate = score(vae, held_out, recipe.p_min)
        names = ("clamp", "shift_probability", "learning_rate", "steps")
        rows.append(
            {"start": start}
            | {name: getattr(recipe, name) for name in names}
            | {
                "held_out_nats": losses.mean(),
                "standard_error": losses.std(ddof=1) / len(held_out) ** 0.5,
                "rate_nats": mean_rate,
            }
        )
    write_table(pd.DataFrame(rows), study.results / "trials", formats=("csv", "md"))
    print_table(pd.DataFrame(rows), f"Trials, on {len(held_out):,} of the prior's images")


def record(study: Study, name: str) -> None:
    rows = study.certify(preset(name), name)
    write_tables(rows, study.results / name)
    certificate = study.out / name / rows["folder"].item() / "certificate.json"
    shutil.copyfile(certificate, study.results / f"{name}-certificate.json")
    print_table(bound_table(rows), f"record-{name}, in nats per image")


def ablation(study: Study) -> None:
    best = preset("mnist")
    settings = {
        "dataset": best["dataset"],
        "beta": best["beta"],
        "prior_fraction": 0.5,
        "prior_steps": SHORT_STEPS,
        "dropout": 0.3,
        "objective": "two-roots",
        "posterior_steps": SHORT_STEPS // 10,
        "sigma": 0.01,
        "bound": "kl",
    }
    shifts = ("shift", "shift_probability")
    optimiser = ("decay", "learning_rate", "clamp")
    changes: dict[str, dict[str, Any]] = {
        "the paper's recipe": {},
        "bound: product": {"bound": "product"},
        "posterior: none": {"posterior_steps": 0},
        "split: 50,000 for the prior": {"prior_fraction": best["prior_fraction"]},
        "prior: smaller sigma": {"sigma": best["sigma"]},
        "prior: no dropout, the record's optimiser": {"dropout": 0}
        | {key: best[key] for key in optimiser},
        "prior: clamped-normal start": {"start": best["start"]},
        "prior: shifts": {key: best[key] for key in shifts},
        "prior: convolutional": {"architecture": "conv"},
    }
    parts = []
    for label, change in changes.items():
        settings |= change
        parts.append(study.certify(settings, "ablation").assign(model=label))
    table = pd.concat(parts, ignore_index=True)
    write_tables(table, study.results / "ablation")
    print_table(bound_table(table), "Each row keeps the changes above it; nats per image")


def baseline(study: Study) -> None:
    rows = study.certify(preset("mnist") | {"objective": "beta-vae"}, "baseline")
    write_tables(rows, study.results / "baseline")
    print_table(bound_table(rows), "The beta-VAE baseline, in nats per image")


PARTS: dict[str, Callable[[Study], None]] = {
    "trials": trials,
    "mnist": lambda study: record(study, "mnist"),
    "omniglot": lambda study: record(study, "omniglot"),
    "ablation": ablation,
    "baseline": baseline,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all, in this order")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out/vae_record"))
    parser.add_argument("--results", type=Path, help="default: studies/results/vae_record")
    parser.add_argument("--budget", type=float, default=1, help="multiplies every number of steps")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    # A run at another budget must not overwrite the published tables unasked.
    published = Path(__file__).parent / "results" / "vae_record"
    results = args.results or (published if args.budget == 1 else args.out / "tables")
    study = Study(args.data_dir, args.out, results, args.budget, Execution(device=args.device))
    for part in args.parts or PARTS:
        PARTS[part](study)


if __name__ == "__main__":
    main()
