"""The modules and images of the folders beside this file. Changing their code changes the keys."""

import numpy as np
import torch
from torch import nn

from vae_certificates.model import GaussianEncoder

IMAGES = np.random.RandomState(0).randint(2, size=(30, 4, 6))


class Encoder(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, dim=1)


def trained():
    """Modules of a user's own class, with the same weights on every machine."""
    modules = Encoder(24, 4), nn.Linear(2, 24)
    stream = np.random.RandomState(1)
    for parameter in nn.ModuleList(modules).parameters():
        parameter.data = torch.tensor(stream.randint(-8, 9, parameter.shape) / 16).float()
    return modules


def build():
    """Library layers only, so that the key is the same under every version of Python."""
    pool = nn.Sequential(nn.Unflatten(1, (1, 784)), nn.AvgPool1d(196), nn.Flatten())
    modules = GaussianEncoder(nn.Sequential(pool, nn.Linear(4, 2))), nn.Linear(1, 784)
    for parameter in nn.ModuleList(modules).parameters():
        nn.init.constant_(parameter, -0.5)
    return modules
