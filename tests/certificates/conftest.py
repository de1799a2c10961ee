"""Small runs that the tests of this folder share."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from gibbsvi.runs import Execution
from vae_certificates import experiment, reporting
from vae_certificates.data import strokes
from vae_certificates.grid import read_grid

TINY = {
    "dataset": "strokes",
    "size": 200,
    "hidden": 8,
    "latents": 3,
    "batch_size": 20,
    "prior_steps": 30,
    "posterior_steps": 10,
}
SERIAL = Execution(jobs=1, threads=1, device="cpu")


@pytest.fixture
def tiny():
    return dict(TINY)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these tests' training. test_reports.py covers it."""
    monkeypatch.setattr(reporting.page, "_add_figures", lambda page, results: None)


@pytest.fixture
def run_tiny(tmp_path, no_figures):
    """Run the tiny settings, with changes, and return the Results."""

    def run(out="out", stack=None, execution=SERIAL, **changes):
        grid = read_grid(TINY | changes)
        return experiment.compute(grid, tmp_path / out, None, stack, execution)

    return run


@pytest.fixture(scope="session")
def certified(tmp_path_factory):
    """A model's folder with every bound, for grey images in a file. Do not change it."""
    home = tmp_path_factory.mktemp("certified")
    grey = strokes(360, 5).reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4))
    np.savez(home / "grey.npz", train=grey[:300], test=grey[300:])
    settings = TINY | {
        "dataset": str(home / "grey.npz"),
        "size": None,
        "sigma_decoder": 0.03,
        "attenuation": 0.01,
        "bound": ["kl", "renyi", "averaged", "product", "betting"],
    }
    table = experiment.run(settings, home / "out", execution=SERIAL)
    return home / "out" / table["folder"][0]


@pytest.fixture
def copy(certified, tmp_path):
    """A copy of that folder, to tamper with."""
    return shutil.copytree(certified, tmp_path / "copy")


@pytest.fixture
def read_folder():
    """certificate.json, the evidence, and w0, mu and w in float64, read without the package."""

    def read(folder):
        networks = [
            {k: v.astype(float) for k, v in load_file(folder / f"{name}.safetensors").items()}
            for name in ("prior", "posterior", "certified")
        ]
        with np.load(folder / "evidence.npz") as evidence:
            return json.loads((folder / "certificate.json").read_text()), dict(evidence), *networks

    return read
