"""A certificate that `certify_model` stored still verifies and loads. Never write it again."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from vae_certificates import load, verify

HOME = Path(__file__).parent / "whole-model-5"
MODEL = f"{HOME / 'my_vae.py'}:VAE"


def test_it_verifies():
    outcome = verify(HOME / "model", images=HOME / "images.npy", model=MODEL)
    assert not outcome.problems
    assert list(outcome.claims) == ["kl"]


def test_it_loads_under_the_modules_own_names():
    stored = load_file(HOME / "model" / "certified.safetensors")
    weights = {name.removeprefix("encoder.model."): each for name, each in stored.items()}
    torch.testing.assert_close(load(HOME / "model", model=MODEL).state_dict(), weights)
