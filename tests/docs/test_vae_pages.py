"""The pages' examples run, and the reference is complete and true."""

import inspect
import json
import re
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import vae_certificates
from gibbsvi import bounds
from gibbsvi.runs import run_cli
from vae_certificates.cli import app
from vae_certificates.devices import own_random_state
from vae_certificates.experiment.candidate import build_cells
from vae_certificates.experiment.grid import read_grid
from vae_certificates.experiment.labels import label_models
from vae_certificates.experiment.plan import make_plan
from vae_certificates.experiment.settings import Settings, check_setting

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "certificates.md").read_text("utf-8")
REFERENCE = (DOCS / "vae-reference.md").read_text("utf-8")


def example(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)
    return code


def test_the_own_vae_example(tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with own_random_state(torch.device("cpu"), 0):
        exec(example("python"), names)
    result = names["result"]
    assert result["n"] == 2000
    assert result["empirical_nats"] < result["certificate_nats"] < result["constant_decoder_nats"]


def test_the_toml_example_certifies_two_models(data_dir, tmp_path, no_figures):
    (tmp_path / "mine.toml").write_text(example("toml"))
    table = vae_certificates.run(
        tmp_path / "mine.toml", tmp_path / "out", data_dir=data_dir, budget=0.02
    ).query("row == 'model'")
    assert list(table["beta"]) == [0.1, 0.1, 1, 1]
    assert (table["empirical_nats"] < table["certificate_nats"]).all()


def test_the_size_and_the_labels_of_the_papers_grid():
    small = {"dataset": "strokes", "size": 10, "hidden": 2, "latents": 2}
    preset = Path(vae_certificates.__file__).parent / "presets" / "paper-mnist.toml"
    cells = build_cells(read_grid(tomllib.loads(preset.read_text()) | small), None)
    assert f"{len(cells)} models" in GUIDE
    labels = label_models(make_plan("paper", cells)["models"]).values()
    assert len(set(labels)) == len(cells)
    assert not [label for label in labels if "start" in label]  # all start alike


@pytest.mark.parametrize("field", fields(Settings), ids=lambda field: field.name)
def test_every_setting_has_its_default_in_the_reference(field):
    (text,) = re.findall(
        rf"^\| `{field.name}` \| ?(?:`([\"\d][^`]*)` )?\|", REFERENCE, re.MULTILINE
    )
    assert (check_setting(field.name, json.loads(text)) if text else None) == field.default


@pytest.mark.parametrize("package", [vae_certificates, bounds])
def test_every_public_function_has_its_arguments_in_the_reference(package):
    for name in package.__all__:
        if inspect.isfunction(function := getattr(package, name)):
            (listed,) = re.findall(rf"^\| `{name}\((.*?)\)`", REFERENCE, re.MULTILINE)
            assert re.findall(r"\w+", listed) == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("command", ["run", "verify", "status", "report", "fetch", "list"])
def test_every_command_and_flag_is_in_the_reference(command, capsys):
    assert run_cli(app, [command, "--help"]) == 0
    assert f"| `{command}" in REFERENCE
    for flag in re.findall(r"--[a-z-]+", capsys.readouterr().out):
        assert f"`{flag}`" in REFERENCE


def test_every_field_of_a_certificate_is_in_the_reference(certified):
    section = REFERENCE.partition("## certificate.json")[2].partition("`bounds.csv`")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    content = json.loads((certified / "certificate.json").read_text())
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(content)
