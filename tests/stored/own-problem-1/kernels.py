import scales
import torch


def bump(residual):
    return torch.exp(-((residual / scales.WIDTH) ** 2) / 2)
