"""Which engine, in which precision, takes a recipe's steps."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gibbsvi.runs import InputError
from vae_certificates.devices import has_bfloat16
from vae_certificates.model import VAE
from vae_certificates.training.engines.perceptron import Sizes, perceptron_sizes
from vae_certificates.training.recipe import Recipe

WIDEST = 2048  # the code of a compiled layer grows with its width
COMPILED_WORK = 4e8  # steps times weights of the encoder: about 1,000 steps at the paper's sizes
COMPILED_THREADS = 2  # with two, the fast engine has nearly caught up
COMPILED_BATCH = 256  # a cautious limit: the kernels are tuned, and timed, at 100


class Method(NamedTuple):
    """A recipe's engine and precision, with "auto" decided."""

    engine: str
    precision: str


def choose_method(vae: VAE, recipe: Recipe, device: torch.device) -> Method:
    """The fastest method that fits the network and the device, unless the recipe names one."""
    sizes = perceptron_sizes(vae)
    if recipe.engine in ("compiled", "fast") and sizes is None:
        raise InputError(
            f"The {recipe.engine} engine trains only the built-in 'mlp' network, unmodified. "
            "Set engine to 'auto' or 'autograd'."
        )
    if recipe.engine == "autograd" or sizes is None:
        if recipe.precision == "bfloat16":
            raise InputError("Only the fast engine, on the built-in 'mlp' network, has bfloat16.")
        return Method("autograd", "float32")
    if recipe.engine == "compiled":
        if recipe.precision == "bfloat16" or not _compilable(sizes, recipe, device):
            raise InputError(
                "The compiled engine runs in float32 on the CPU, with ReLUs, per-network noise, "
                f"and batches and layers of at most {WIDEST:,}. Set engine to 'auto' or 'fast'."
            )
        return Method("compiled", "float32")
    precision = recipe.precision
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16(device) else "float32"
    free = recipe.engine == "auto" and precision == "float32" and _compilable(sizes, recipe, device)
    return Method("compiled" if free and _repays_compiling(sizes, recipe) else "fast", precision)


def _compilable(sizes: Sizes, recipe: Recipe, device: torch.device) -> bool:
    narrow = max(*sizes.widths[0], recipe.batch_size) <= WIDEST
    return device.type == "cpu" and narrow and sizes.activation == "relu" and not recipe.per_weight


def _repays_compiling(sizes: Sizes, recipe: Recipe) -> bool:
    """The kernels take seconds to compile, use one thread, and fill the registers of AVX-512."""
    work = recipe.steps * sizes.hidden * (sizes.pixels + sizes.hidden)
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    small = recipe.batch_size <= COMPILED_BATCH and torch.get_num_threads() <= COMPILED_THREADS
    return wide and small and work >= COMPILED_WORK
