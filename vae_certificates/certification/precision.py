"""Full float32 arithmetic for a block of code, whatever shortcuts the caller has turned on.

PyTorch has two sets of switches for TensorFloat-32 and bfloat16: the older flags, and from version
2.9 a tree of `fp32_precision` settings. Reading an older flag raises an error if the two disagree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import backends


@contextmanager
def no_autocast(device: torch.device) -> Iterator[None]:
    """Suspend an enclosing `torch.autocast`, on this device and on the CPU."""
    with torch.autocast("cpu", enabled=False), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, TensorFloat-32 or bfloat16, and repeatable convolutions. All is put back."""
    with ExitStack() as restore:
        restore.enter_context(no_autocast(device))
        _change(restore, backends.cudnn, "deterministic", True)
        _change(restore, backends.cudnn, "benchmark", False)
        if hasattr(backends, "fp32_precision"):
            _set_current_switches(restore)
        else:
            _change(restore, backends.cudnn, "allow_tf32", False)
            _set_older_matmul_switch(restore)
        yield


def _change(restore: ExitStack, owner: object, name: str, value: object) -> None:
    if (before := getattr(owner, name)) != value:
        restore.callback(setattr, owner, name, before)
        setattr(owner, name, value)


def _set_older_matmul_switch(restore: ExitStack) -> None:
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _set_current_switches(restore: ExitStack) -> None:
    """From the root down. A setting that follows its parent is then left alone, and still does."""
    cudnn, mkldnn = vars(backends)["cudnn"], vars(backends)["mkldnn"]
    products = [backends.cuda.matmul, mkldnn.matmul]
    before = [each.fp32_precision for each in products]
    for owner in (backends, cudnn, *products, cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn):
        _change(restore, owner, "fp32_precision", "ieee")
    if torch.get_float32_matmul_precision() != "highest":  # torch.compile needs the two to agree
        for owner, value in zip(products, before, strict=True):  # which the older switch overwrites
            restore.callback(setattr, owner, "fp32_precision", value)
        _set_older_matmul_switch(restore)
