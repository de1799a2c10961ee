"""Result folders of every released format still open, verify and resume.

The folders beside this file were written by the TOML files next to them. Never write them again:
a new format gets a new folder.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import gibbsvi
import vae_certificates

SERIAL = gibbsvi.Execution(jobs=1)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def records(folder):
    return {path.name: path.read_bytes() for path in (folder / "records").iterdir()}


def test_a_study_opens_and_resumes_without_new_work(old):
    stored, before = pd.read_csv(old / "study" / "summary.csv"), records(old / "study")
    opened = gibbsvi.load_study(old / "study").summary
    pd.testing.assert_frame_equal(opened[list(stored)], stored, check_dtype=False)
    gibbsvi.run_study(old / "study.toml", old / "study", execution=SERIAL)
    assert records(old / "study") == before


def test_a_certificate_verifies_and_its_run_resumes_without_new_work(old):
    stored, before = pd.read_csv(old / "vae" / "bounds.csv"), records(old / "vae")
    (model,) = (old / "vae" / "models").iterdir()
    assert vae_certificates.verify(model)
    table = vae_certificates.run(old / "vae.toml", old / "vae", execution=SERIAL)
    assert list(table["certificate_nats"]) == pytest.approx(list(stored["certificate_nats"]))
    assert records(old / "vae") == before
