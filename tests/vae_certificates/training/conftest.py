"""Small networks and images for the training tests."""

import numpy as np
import pytest
import torch
from torch import nn

from vae_certificates.devices import own_random_state
from vae_certificates.model import VAE, build_vae


@pytest.fixture(autouse=True)
def one_thread():
    """Networks this small run slower on several."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def bars():
    """230 images of 5 x 6 pixels, each with one full row and one full column."""
    rng = np.random.default_rng(0)
    images = np.zeros((230, 5, 6), dtype=np.float32)
    images[np.arange(230), rng.integers(5, size=230), :] = 1
    images[np.arange(230), :, rng.integers(6, size=230)] = 1
    return images.reshape(230, 30)


@pytest.fixture
def vae():
    return build_vae((5, 6), hidden=24, latents=4)


@pytest.fixture
def confident_vae(vae):
    """Many of its logits lie outside the clamp, on the right side and on the wrong one."""
    with torch.no_grad():
        vae.decoder[-1].bias.copy_(torch.linspace(-9, 9, 30))
    return vae


class OwnEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(30, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
        self.mean, self.log_sd = nn.Linear(16, 5), nn.Linear(16, 5)
        self.register_buffer("offset", torch.full((30,), 0.3))

    def forward(self, x):
        hidden = self.body(x - self.offset)
        return self.mean(hidden), self.log_sd(hidden)


@pytest.fixture
def own_vae():
    """A user's network, with dropout, batch normalisation and a constant buffer."""
    with own_random_state(torch.device("cpu"), 0):
        return VAE(OwnEncoder(), nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 30)))
