"""Evaluate a risk of the whole sample at many points, in blocks that fit in memory.

Its rows cannot be cut, and its work need not grow as n does: an AUC compares n^2 pairs. So the risk
is watched once, and the largest tensors that it makes decide how many points go into a block.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gibbsvi.core.losses.batching import Blocks, Loss, mean_loss, on_any_device
from gibbsvi.core.prior import Prior

BLOCK = 2**19  # numbers. A risk makes many more calls than a loss, and they have to be shared.


class _Sizes(TorchFunctionMode):
    """The largest tensor made from theta, and the largest made without it."""

    def __init__(self, theta: Tensor) -> None:
        super().__init__()
        self.from_theta = {id(theta): theta}  # held, so that no id is used again
        self.largest = {True: 1, False: 1}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        varies = any(id(leaf) in self.from_theta for leaf in tree_leaves((args, kwargs)))
        for made in tree_leaves(result):
            if isinstance(made, Tensor):
                self.largest[varies] = max(self.largest[varies], made.numel())
                if varies:
                    self.from_theta[id(made)] = made
        return result


def whole_sample_blocks(risk: Loss, prior: Prior, stats: Tensor) -> Blocks:
    """The risk in free coordinates, on a stack of data sets (r, n, k)."""

    def as_one_loss(theta: Tensor, data: Tensor) -> Tensor:
        return torch.as_tensor(risk(theta, data), dtype=torch.float64).reshape(1) * len(data)

    mean = mean_loss(as_one_loss)
    blocks = Blocks(lambda u, x: mean(prior.to_theta(u.cpu()).to(u.device), x), stats, False)
    theta = prior.to_theta(prior.centre).to(stats.device, copy=True)
    with contextlib.suppress(Exception), _Sizes(theta) as sizes:  # the checks report a failure
        on_any_device(risk)(theta, stats[0])
    # What theta does not enter is computed once for each block, so a block is at least that large.
    room = max(BLOCK, blocks.capacity * blocks.chunk, 2 * sizes.largest[False])
    blocks.capacity = max(1, room // max(sizes.largest[True], len(theta)))
    blocks.most_sets = max(1, room // sizes.largest[False])
    return blocks
