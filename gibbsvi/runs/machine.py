"""The machine that a task runs on: its cores, GPUs, thread pools and library versions.

This layer never imports torch. It speaks to torch only if the caller has loaded it already.
"""

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LIBRARIES = ("gibbsvi", "numpy", "scipy", "torch", "pymc", "arviz")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def core_count() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    import joblib

    return int(joblib.cpu_count())


def gpu_count() -> int:
    """The number of CUDA devices that torch can use. With too old a driver it still sees them."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.device_count()) if torch is not None and torch.cuda.is_available() else 0


def current_gpu() -> int:
    """The card that the user chose with `torch.cuda.set_device`, else 0."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def threads_each(cores: int, workers: int) -> int:
    """An equal share of the cores, and no more than the user's OMP_NUM_THREADS."""
    share = max(1, cores // workers)
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(wanted)) if wanted.isdecimal() and int(wanted) > 0 else share


def thread_variables(threads: int) -> dict[str, str]:
    """The environment that gives numerical libraries this many threads when they load."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


@contextlib.contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Give BLAS, OpenMP and torch this many threads, whether they are loaded now or later."""
    from threadpoolctl import threadpool_limits

    with contextlib.ExitStack() as restore:
        torch = sys.modules.get("torch")
        if torch is not None:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.enter_context(threadpool_limits(threads))
        if torch is not None:
            torch.set_num_threads(threads)
        for name, value in thread_variables(threads).items():
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield


@functools.cache
def versions() -> dict[str, str]:
    """The versions of Python and of the installed libraries that decide the numbers."""
    from importlib import metadata

    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@functools.cache
def _hardware() -> dict[str, Any]:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                processor = line.partition(":")[2].strip()
                break
    system = f"{platform.system()} {platform.machine()}"
    return {"system": system, "cpu": processor, "cores": core_count()}


def environment(device: str, threads: int) -> dict[str, Any]:
    """What a record says about where it was computed."""
    found = {"versions": versions(), **_hardware(), "threads": threads, "device": device}
    torch = sys.modules.get("torch")
    if torch is not None and device.startswith(("auto", "cuda")) and torch.cuda.is_initialized():
        found["gpu"] = torch.cuda.get_device_name(device if ":" in device else None)
    return found
