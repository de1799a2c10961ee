"""studies/vae_experiment.py and vae_questions.py, with small networks and a few steps."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gibbsvi.runs import Execution, run_cli
from vae_certificates.data import strokes

pytestmark = pytest.mark.filterwarnings("ignore:.*above the loss of the constant decoder")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a script on small images, and returns its exit status and its folder of tables."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    for slow in ("figures.gap", "gallery.curves", "gallery.picture"):
        monkeypatch.setattr(f"vae_certificates.reporting.{slow}_figure", lambda *_: None)
    images = strokes(160, 0).reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)) > 0.2
    np.savez(tmp_path / "ink.npz", train=images[:120], test=images[120:])
    study = importlib.import_module("vae_readings").Study
    full_size = study.run
    small = {"hidden": 8, "latents": 2, "batch_size": 20}
    monkeypatch.setattr(
        study, "run", lambda self, config, name: full_size(self, config | small, name)
    )

    def run(script, *words):
        words += ("--dataset", tmp_path / "ink.npz", "--budget", 2e-5, "--jobs", 1)
        words += ("--out", tmp_path / "out", "--results", tmp_path / "results")
        status = run_cli(importlib.import_module(script).app, list(map(str, words)))
        return status, tmp_path / "results" / "budget-2e-05"

    return run


def test_the_whole_experiment_pauses_goes_on_and_claims_nothing_of_a_few_steps(command):
    status, results = command("vae_experiment", "--reading", "authors", "--stop-after", "1s")
    assert status == 3
    assert "pending" in set(pd.read_csv(results / "findings.csv")["authors, ink"])

    assert command("vae_experiment", "--reading", "authors")[0] == 0
    verdicts = pd.read_csv(results / "findings.csv")["authors, ink"]
    assert verdicts.tolist() == ["not testable at this budget"] * 9
    folder = results / "ink" / "authors"
    assert set(pd.read_csv(folder / "grid.csv")["status"]) == {"done"}
    assert {file.name for file in folder.glob("*.png")} == {"figure1.png", "figure2.png"}


def test_a_shorter_baseline_is_a_checkpoint_of_the_longer(command, tmp_path):
    readings = importlib.import_module("vae_readings")
    name = str(tmp_path / "ink.npz")
    part = readings.baseline_of("authors", name, 1) | {"posterior_steps": [100, 200]}
    study = readings.Study(name, 1, tmp_path, tmp_path, execution=Execution(jobs=1))
    table = study.run(readings.models_of("authors", name, 1, part), "two").query("row == 'model'")
    short, long = (study.test_curve("two", folder) for folder in table["folder"].unique())
    assert short[100] == long[100] != long[200]


def test_the_best_checkpoint_is_the_lowest_point_of_the_curve(command):
    status, results = command("vae_questions", "baseline", "priors")
    assert status == 0
    curve = pd.read_csv(results / "ink" / "baseline-curve-authors.csv").set_index("step")
    table = pd.read_csv(results / "ink" / "match-authors.csv").query("bound == 'kl'")
    steps = table.set_index("name")["steps"]
    assert steps["β-VAE, best checkpoint"] == curve["monitor_loss"].idxmin()
    assert (steps["β-VAE, last checkpoint"], steps["prior, dropout 0.1"]) == (10, 3)
    match = (results / "ink" / "match-authors.md").read_text("utf-8")
    assert match.count("| too few steps | too few steps |") == 3


def test_the_core_is_twenty_models_and_claims_nothing_of_a_few_steps(command):
    status, results = command("vae_questions", "core")
    folder = results / "ink" / "core-authors"
    assert status == 0
    assert len(pd.read_csv(folder / "grid.csv").query("row == 'model' and bound == 'kl'")) == 20
    verdicts = pd.read_csv(folder / "findings.csv")["verdict"]
    assert verdicts.tolist() == ["not testable at this budget"] * 8


def test_with_the_same_steps_each_model_of_the_core_is_as_long_as_the_baseline(command):
    status, results = command("vae_questions", "core", "--same-steps")
    assert status == 0
    models = pd.read_csv(results / "ink" / "core-authors-same-steps" / "grid.csv")
    assert set(models["steps"].dropna()) == {10}
    assert command("vae_questions", "sigma", "--same-steps")[0] == 2
    learnt = importlib.import_module("vae_core").core_of("authors", "omniglot", 1, True)["grid"][1]
    assert (learnt["prior_steps"], learnt["posterior_steps"]) == (100_000, 400_000)


def test_the_sweep_over_sigma_has_every_pair(command):
    status, results = command("vae_questions", "sigma")
    folder = results / "ink" / "sigma-authors"
    models = pd.read_csv(folder / "grid.csv").query("row == 'model' and bound == 'kl'")
    assert status == 0
    assert len(set(zip(models["sigma_encoder"], models["sigma_decoder"], strict=True))) == 16
    assert pd.read_csv(folder / "findings.csv")["finding"].item().startswith("σ")


def test_a_short_posterior_is_named_so_and_is_judged_only_after_a_whole_prior(command):
    status, results = command("vae_questions", "dropout", "posteriors", "--short")
    assert status == 0
    match = (results / "ink" / "match-authors.md").read_text("utf-8")
    assert "| Figure 1's posterior, dropout 0.3 | pending |" in match
    assert "| Figure 1's posterior, dropout 0.3, short | 4 |" in match  # 3 for the prior, as ever
    assert command("vae_questions", "core", "--short")[0] == 2

    table = pd.read_csv(results / "ink" / "dropout-authors-short.csv")
    helped = (table["beta"] == 0.03) & (table["dropout"] > 0)
    curves = pd.read_csv(results / "ink" / "dropout-authors-short-curves.csv")
    assert curves["step"].tolist() == [3]  # the priors' alone
    script = importlib.import_module("vae_overfitting")
    assert script.rise_of(pd.Series([9, 7, 5, 5, 5, 2, 5, 5, 5, 5, 5, 7])) == pytest.approx(1)

    def verdict(steps=174_000, change=-5, rise=2, short=True):
        losses = table.assign(steps=steps, sampled_test_nats=70 + change * helped)
        return script.dropout_verdict(losses, "authors", rise, short)["verdict"]

    assert verdict() == "reproduced, with a short posterior"
    assert verdict(change=5) == "not reproduced, with a short posterior"
    assert verdict(rise=0.5) == "not testable: no over-fitting"
    assert verdict(steps=173_999) == verdict(short=False) == "not testable at this budget"
    assert verdict(steps=750_000, short=False) == "reproduced"
