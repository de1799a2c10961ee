"""studies/vae_paper.py, with small networks and a few steps."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vae_certificates
from gibbsvi.errors import InputError
from gibbsvi.report import write_table
from gibbsvi.runs import Execution, run_cli
from vae_certificates.data import strokes
from vae_certificates.experiment.grid import read_grid
from vae_certificates.reporting import gallery

SMALL = {"hidden": 8, "latents": 2, "batch_size": 20}
PROMISED = ("bounds.csv", "bounds.tex", "findings.csv", "figure1.png", "figure2.png", "report.html")


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    return importlib.import_module


@pytest.fixture
def command(module, tmp_path, monkeypatch, no_figures):
    """Runs the script in `tmp_path` on small images, and returns its exit status."""
    monkeypatch.chdir(tmp_path)
    images = strokes(160, 0).reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)) > 0.2
    np.savez("ink.npz", train=images[:120], test=images[120:])
    preset = vae_certificates.read_preset
    monkeypatch.setattr(vae_certificates, "read_preset", lambda name: preset(name) | SMALL)

    def run(line):
        words = [*line.split(), "--dataset", "ink.npz", "--jobs", "1"]
        return run_cli(
            module("vae_paper").app, words + ["--budget", "2e-5"] * ("budget" not in line)
        )

    return run


@pytest.fixture
def no_drawing(module, monkeypatch):
    for name in ("vae.page", "vae.core"):
        monkeypatch.setattr(module(name), "draw_figures", lambda *_: [])


def models(path):
    table = pd.read_csv(Path(path, "bounds.csv"))
    return table.query("row == 'model' and bound == 'kl'").reset_index(drop=True)


@pytest.mark.parametrize("reading", ["text", "authors"])
def test_the_sizes_are_parts_of_the_published_grid(module, reading):
    def of(size):
        config = module("vae.sizes").SIZES[size].models(reading, "omniglot", 1)
        return {str(settings.in_effect()) for settings in read_grid(config).settings}

    assert [len(of(size)) for size in ("small", "figure1", "full")] == [10, 9, 74]
    assert of("small") | of("figure1") < of("full")


@pytest.mark.slow
def test_small_says_its_cost_pauses_goes_on_and_ends_on_one_page(command, capsys):
    assert command("small --out here --stop-after 1s") == 3
    assert capsys.readouterr().out.startswith("ink: 10 models to go: about ")
    assert "still missing" in Path("here/report.html").read_text("utf-8")
    assert set(pd.read_csv("here/findings.csv")["verdict"]) == {"pending"}

    assert command("small --out here") == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert last == f"Report: {Path('here/report.html').absolute()}"
    assert "by the paper's text: 10 of 10 models are certified" in lines[2]
    assert max(map(len, lines[1:])) <= 80
    assert all(Path("here", name).exists() for name in PROMISED)
    assert {path.name for path in Path().iterdir()} == {"here", "ink.npz"}
    page, findings = Path("here/report.html").read_text("utf-8"), pd.read_csv("here/findings.csv")
    assert (page.count("<img"), "still missing" in page) == (2, False)
    assert "Large β under-fits" in page
    assert set(findings["verdict"]) == {"not testable at this budget"}
    assert vae_certificates.verify(Path("here", models("here")["folder"][3]))


@pytest.mark.slow
@pytest.mark.usefixtures("no_drawing")
def test_figure1_gathers_its_rows_a_prior_at_a_time_from_several_machines(command, capsys):
    gathered = Path("table/ink/figure1-2e-05")
    assert command("figure1 --out one --results table --beta 0.3") == 0
    assert list(models(gathered).query("status == 'done'")["beta"]) == [0.3] * 3
    assert (gathered / "summary.md").read_text("utf-8").count("| pending | pending |") == 6
    assert pd.read_csv(gathered / "findings.csv")["models"][0] == "3 of 9"

    assert command("figure1 --out two --beta 1") == 0
    assert command("figure1 --out one --results table --merge two") == 0
    capsys.readouterr()
    assert command("figure1 --out three --results table") == 0
    assert capsys.readouterr().out.startswith("ink: 3 models to go")
    assert len(list(Path("three").rglob("certificate.json"))) == 3

    assert command("figure1 --out whole") == 0
    columns = ["model", "certificate_nats", "test_nats", "vacuous"]
    pd.testing.assert_frame_equal(models(gathered)[columns], models("whole")[columns], rtol=0)
    assert "best" in set(pd.read_csv("whole/bounds.csv")["row"])
    assert "best" not in set(pd.read_csv(gathered / "bounds.csv")["row"])

    # Rows of other models are neither taken in nor overwritten.
    assert command("figure1 --out four --results table --merge whole --budget 4e-5") == 2
    assert "no finished model" in capsys.readouterr().err
    np.savez("ink.npz", train=np.eye(49)[:30], test=np.eye(49)[30:])
    before = (gathered / "bounds.csv").read_bytes()
    assert command("figure1 --out five --results table") == 2
    assert "would be lost" in capsys.readouterr().err
    assert (gathered / "bounds.csv").read_bytes() == before


def test_a_model_that_was_run_twice_keeps_its_first_rows(module):
    def table(certificate, status="done"):
        row = {"row": "model", "folder": "models/a", "bound": "kl", "status": status}
        return pd.DataFrame([row | {"certificate_nats": certificate}])

    merged = module("vae.tables").merged
    assert merged(table(80.0), [table(90.0), table(70.0)])["certificate_nats"].item() == 90
    assert merged(table(None, "failed"), [table(70.0)])["status"].item() == "done"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("figure1 --out out --beta 0.2", "has no β = 0.2. It has 0.1, 0.3, 1"),
        ("figure1 --out out --merge ink.npz", "--merge needs"),
        ("figure1 --out out --results table --merge ink.npz", "Cannot read the bound table"),
        ("small --out .", "already holds findings.csv"),
        ("core --beta 1", "are for small, figure1 and full"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, capsys, line, message):
    Path("findings.csv").write_text("mine")
    assert command(line) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"findings.csv", "ink.npz"}


def test_without_burdas_file_mnist_still_runs_and_the_stand_in_is_named(
    module, monkeypatch, capsys
):
    def fetch(name, data_dir):
        raise InputError(f"{name} was not downloaded.")

    monkeypatch.setattr("vae_certificates.data.fetch", fetch)
    experiment = module("vae.experiment").Experiment(
        "full", "text", None, None, None, {"data_dir": None}
    )
    (job,) = experiment.jobs(module("vae.sizes").SIZES["full"].datasets)
    assert job.config["dataset"] == "binarized-mnist"
    assert "--dataset omniglot-rebuilt" in capsys.readouterr().err
    assert "Omniglot is left out" in experiment.notes[0]
    with pytest.raises(InputError, match="--dataset omniglot-rebuilt"):
        experiment.jobs(["omniglot"])


@pytest.mark.parametrize(
    ("typed", "folder", "baseline_fraction"),
    [
        ("Omniglot_Rebuilt", "omniglot-rebuilt", 23_000 / 24_345),
        ("Binarised MNIST", "binarized-mnist", 50_000 / 60_000),
    ],
)
def test_any_spelling_of_a_data_set_gets_its_preset_table_and_notice(
    module, monkeypatch, tmp_path, typed, folder, baseline_fraction
):
    seen = []
    experiment = module("vae.experiment").Experiment
    monkeypatch.setattr(experiment, "announce", lambda self, jobs, _: seen.extend([self, *jobs]))
    words = ["figure1", "--reading", "authors", "--estimate", "--results", str(tmp_path)]
    assert run_cli(module("vae_paper").app, [*words, "--dataset", typed]) == 0
    run, job = seen
    assert job.config["baseline_fraction"] == pytest.approx(baseline_fraction, abs=1e-5)
    assert job.results == tmp_path / folder / "figure1-authors"
    assert any("stand-in" in note for note in run.notes) == (folder == "omniglot-rebuilt")


@pytest.fixture
def curves(monkeypatch, no_figures):
    """The questions read curves.csv, which is written along with the figures."""

    def write(page, results):
        write_table(gallery.curves_table(results.models), results.store.folder / "curves", ["csv"])

    monkeypatch.setattr("vae_certificates.reporting.page._add_figures", write)


@pytest.mark.usefixtures("curves")
def test_a_shorter_baseline_is_a_checkpoint_of_the_longer(command, module, tmp_path):
    readings, options = module("vae.readings"), {"execution": Execution(jobs=1)}
    part = readings.baselines_of("authors", "ink") | {"beta": 0.1, "posterior_steps": [100, 200]}
    study = module("vae.questions").Study("ink.npz", 1, tmp_path, tmp_path, options)
    table = study.run(readings.models_of("authors", "ink.npz", 1, part), "two")
    short, long = (study.test_curve("two", folder) for folder in table["folder"].unique())
    assert short[100] == long[100] != long[200]


@pytest.mark.usefixtures("curves")
def test_the_best_checkpoint_is_the_lowest_point_of_the_curve(command):
    assert command("baseline --out out") == 0
    results = Path("out/budget-2e-05/ink")
    curve = pd.read_csv(results / "baseline-curve-authors.csv").set_index("step")
    steps = pd.read_csv(results / "match-authors.csv").query("bound == 'kl'")["steps"]
    assert list(steps) == [10, curve["monitor_loss"].idxmin()]


@pytest.mark.slow
@pytest.mark.usefixtures("no_drawing")
def test_the_core_is_twenty_models_as_long_as_the_baseline(command, module):
    assert command("core --out out") == 0
    folder = Path("out/budget-2e-05/ink/core-authors-same-steps")
    steps = pd.read_csv(folder / "grid.csv").query("row == 'model' and bound == 'kl'")["steps"]
    assert list(steps) == [10] * 20
    verdicts = pd.read_csv(folder / "findings.csv")["verdict"]
    assert verdicts.tolist() == ["not testable at this budget"] * 8
    learnt = module("vae.core").core_of("authors", "omniglot", 1)["grid"][1]
    assert (learnt["prior_steps"], learnt["posterior_steps"]) == (100_000, 400_000)


@pytest.mark.slow
@pytest.mark.usefixtures("curves")
def test_dropout_is_judged_only_after_a_whole_prior_that_over_fits(command, module):
    assert command("dropout --out out") == 0
    table = pd.read_csv("out/budget-2e-05/ink/dropout-authors-short.csv")
    helped = (table["beta"] == 0.03) & (table["dropout"] > 0)
    priors = pd.read_csv("out/budget-2e-05/ink/dropout-authors-short-curves.csv")
    assert priors["step"].tolist() == [3]
    script = module("vae.overfitting")
    assert script.rise_of(pd.Series([9, 7, 5, 5, 5, 2, 5, 5, 5, 5, 5, 7])) == pytest.approx(1)

    def verdict(steps=174_000, change=-5, rise=2):
        losses = table.assign(steps=steps, sampled_test_nats=70 + change * helped)
        return script.dropout_verdict(losses, "authors", rise)["verdict"]

    assert verdict() == "reproduced, with a short posterior"
    assert verdict(change=5) == "not reproduced, with a short posterior"
    assert verdict(rise=0.5) == "not testable: no over-fitting"
    assert verdict(steps=173_999) == "not testable at this budget"
