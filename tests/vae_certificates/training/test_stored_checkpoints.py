"""Checkpoints of every released format still resume. Each was written after 50 of 80 steps."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from vae_certificates.model import build_vae
from vae_certificates.training import Recipe, train

STORED = Path(__file__).parents[2] / "stored"
IMAGES = (np.arange(240).reshape(40, 6) % 7 < 3).astype(np.float32)
COMMON = {"steps": 80, "batch_size": 8, "n_bound": 40, "attenuation": 0.01}


@pytest.mark.parametrize(
    ("folder", "options", "tolerance"),
    [
        ("checkpoint-1/float32", {"precision": "float32"}, 1e-4),
        ("checkpoint-1/bfloat16", {"precision": "bfloat16"}, 3e-3),
        ("checkpoint-2", {"precision": "float32", "posterior_noise": "per-weight"}, 1e-4),
    ],
)
def test_a_stored_checkpoint_resumes(folder, options, tolerance, tmp_path):
    shutil.copytree(STORED / folder, tmp_path / "old")
    vae, recipe = build_vae(6, hidden=5, latents=2), Recipe("quadratic", **COMMON, **options)
    fractions = []
    resumed = train(vae, IMAGES, recipe, checkpoint=tmp_path / "old", progress=fractions.append)
    assert fractions == [1, 1]
    unbroken = train(vae, IMAGES, recipe)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=tolerance)
