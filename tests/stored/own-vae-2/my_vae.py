"""The modules of the folder beside this file. Changing them changes its keys."""

from torch import nn

from vae_certificates.model import GaussianEncoder


def build():
    layers = nn.Unflatten(1, (1, 784)), nn.AvgPool1d(392), nn.Flatten(), nn.Linear(2, 2)
    encoder, decoder = GaussianEncoder(nn.Sequential(*layers)), nn.Linear(1, 784)
    for parameter in (*encoder.parameters(), *decoder.parameters()):
        nn.init.constant_(parameter, -1)
    return encoder, decoder
