"""Maps of the parameters that often leave a loss unchanged, and so repeat each of its modes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

MAX_RELABELLED = 24  # dimensions


def _relabellings(p: int) -> set[tuple[int, ...]]:
    """A swap and a rotation of a mixture's components, which generate all orders of them.

    The leading coordinates are the components' parameters, listed by component or by parameter.
    """
    found = set()
    for components in range(2, p + 1 if p <= MAX_RELABELLED else 0):
        labels = np.arange(components)
        for each in range(1, p // components + 1):
            used = np.arange(components * each)
            for table in (used.reshape(components, each), used.reshape(each, components).T):
                for order in (np.r_[1, 0, labels[2:]], np.roll(labels, 1)):
                    mapping = np.arange(p)
                    mapping[table] = table[order]
                    found.add(tuple(mapping.tolist()))
    return found


@cache
def _maps(p: int) -> tuple[Tensor, Tensor]:
    orders = torch.tensor(sorted(_relabellings(p)), dtype=torch.long).view(-1, p)
    flips = 1 - 2 * torch.eye(p)[: p if 1 < p <= MAX_RELABELLED else 0]
    signs = torch.cat([torch.ones(len(orders), p), flips, -torch.ones(1, p)]).double()
    return torch.cat([orders, torch.arange(p).expand(len(flips) + 1, -1)]), signs


def images(points: Tensor) -> Tensor:
    """Points (b, p) relabelled, with one sign changed, and with all changed: (b, maps, p)."""
    orders, signs = _maps(points.shape[1])
    return points[:, orders] * signs
