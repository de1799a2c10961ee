"""Evaluate a risk of the whole sample at many points, in blocks that fit in memory.

Its rows cannot be cut, so the largest tensors that it makes decide how many points share a block.
"""

import torch
from torch import Tensor

from gibbsvi.core.losses.batching import Blocks, Loss, mean_loss
from gibbsvi.core.losses.sizes import largest_tensors
from gibbsvi.core.prior import Prior

BLOCK = 2**18  # numbers. A risk makes more calls than a loss does, and points have to share them.


def whole_sample_blocks(risk: Loss, prior: Prior, stats: Tensor) -> Blocks:
    """The risk in free coordinates, on a stack of data sets (r, n, k)."""

    def as_one_loss(theta: Tensor, data: Tensor) -> Tensor:
        return torch.as_tensor(risk(theta, data), dtype=torch.float64).reshape(1) * len(data)

    mean = mean_loss(as_one_loss)
    blocks = Blocks(lambda u, x: mean(prior.to_theta(u.cpu()).to(u.device), x), stats, False)
    varying, constant = largest_tensors(risk, prior.to_theta(prior.centre), stats[0])
    # What theta does not enter is computed once for each block, so a block is at least that large.
    room = max(BLOCK, blocks.capacity * blocks.chunk, 4 * constant)
    blocks.capacity = max(1, room // max(varying, prior.dimension))
    blocks.most_sets = max(1, room // constant)
    return blocks
