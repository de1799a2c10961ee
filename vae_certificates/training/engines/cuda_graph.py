"""Capture of a training step as a CUDA graph, which then costs one launch instead of a hundred.

This follows "Whole-network capture" in PyTorch's notes on CUDA semantics. The step must read its
inputs from tensors that are overwritten in place, draw no random numbers, read nothing back and
take no decision that depends on a value. The tests check that without a GPU.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WARM_UP_STEPS = 3


def capture(
    step: Callable[[], None], changing: Sequence[Tensor], device: torch.device
) -> torch.cuda.CUDAGraph:
    """A graph whose `replay` does `step`. The `changing` tensors are left as they were found.

    The warm-up lets the libraries set up their workspaces, and the feed its pools, outside the
    capture. It takes real steps, which are then undone. The capture itself runs nothing.
    """
    with torch.cuda.device(device), torch.no_grad():
        saved = [tensor.clone() for tensor in changing]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(side)

        graph = torch.cuda.CUDAGraph()
        # The default capture stream belongs to whichever GPU the process captured on first.
        with torch.cuda.graph(graph, stream=side):
            step()
        for tensor, value in zip(changing, saved, strict=True):
            tensor.copy_(value)
    return graph
