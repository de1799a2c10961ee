"""The images and random numbers that each training step consumes.

Nothing here has a history. A block of steps has a plan, which follows from the recipe's seed and
the block's number, so a resumed, a stacked and a lone training all see the same draws.

Fresh normals for a million weights cost nearly as much as a step's matrix products. A draw is
therefore a window, at a random offset, into one fixed pool of random numbers. That is good enough
to train on. Certificates never use it.

Shapes: G models, B images, D pixels.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gibbsvi.runs import derive_seed
from vae_certificates.devices import lasting_copy
from vae_certificates.model import picture_shape
from vae_certificates.training.recipe import Recipe

BLOCK = 50  # steps
OFFSETS = 2**16
STRIDE = 4  # numbers between offsets: a dot product is much slower on unaligned memory
WEIGHTS, LATENTS, PIXELS, DROPOUT = USES = range(4)


class Feed:
    """Serves one step after another to the models of a stack, without leaving the device."""

    def __init__(
        self, images: Tensor, shape: Sequence[int] | None, recipes: Sequence[Recipe]
    ) -> None:
        self.recipes = recipes
        self.count, self.pixels = images.shape
        self.device = images.device
        self.batch = recipes[0].batch_size
        self.sample = images[:: max(1, self.count // 100)]
        shift = recipes[0].shift
        self.images = _all_shifts(images, shape, shift) if shift else images
        # The current step: images, their row shifts, their column shifts, then the pools' offsets.
        # It is overwritten in place, so that a captured CUDA graph sees each new step.
        self.row = images.new_zeros((len(recipes), 3 * self.batch + len(USES)), dtype=torch.int64)
        self._pools: dict[tuple[int, int], Tensor] = {}
        self._arrays: dict[tuple[int, int], np.ndarray] = {}
        self._orders = functools.lru_cache(2 * len(recipes))(functools.partial(_order, self.count))

    def plan(self, block: int) -> Tensor:
        """The rows of a block's steps, (BLOCK, G, row), on the CPU."""
        keys = [(recipe.seed, recipe.shift_probability) for recipe in self.recipes]
        distinct = dict(zip(keys, self.recipes, strict=True))  # a grid's models share their seed
        plans = {key: self._plan(recipe, block) for key, recipe in distinct.items()}
        return torch.from_numpy(np.stack([plans[key] for key in keys], axis=1))

    def _plan(self, recipe: Recipe, block: int) -> np.ndarray:
        rng = np.random.default_rng(derive_seed("block", recipe.seed, block))
        offsets = rng.integers(OFFSETS, size=(BLOCK, len(USES)))
        shifts = rng.integers(2 * recipe.shift + 1, size=(2, BLOCK, self.batch))
        shifts[:, rng.random((BLOCK, self.batch)) >= recipe.shift_probability] = recipe.shift
        start, stop = block * BLOCK * self.batch, (block + 1) * BLOCK * self.batch
        pieces = [
            self._orders(recipe.seed, first // self.count)[max(start - first, 0) : stop - first]
            for first in range(start - start % self.count, stop, self.count)
        ]
        indices = np.concatenate(pieces).reshape(BLOCK, self.batch)
        return np.concatenate([indices, *shifts, offsets], axis=1, dtype=np.int64)

    def x(self) -> Tensor:
        """The step's images, (G, B, D), shifted and binarised as the recipes say."""
        indices, down, across, _ = self.row.split([self.batch] * 3 + [len(USES)], dim=1)
        if self.recipes[0].shift:
            x = self.images[indices, down, across]
        else:
            x = self.images.index_select(0, indices.flatten())
        x = x.reshape(-1, self.batch, self.pixels)
        if self.recipes[0].binarise:
            x.gt_(self.draw(PIXELS, self.batch, self.pixels))
        return x

    def fill(self, x: np.ndarray) -> None:
        """`x()` for a lone model on the CPU, into an array (B, D)."""
        if self.recipes[0].shift:
            x[:] = self.x().numpy()[0]
            return
        self.images.numpy().take(self._lone_row[: self.batch], axis=0, out=x, mode="clip")
        if self.recipes[0].binarise:
            x[:] = x > self.array(PIXELS, self.batch, self.pixels)

    def ink(self) -> float:
        """Roughly the share of a batch's pixels that are not zero."""
        return float((self.sample if self.recipes[0].binarise else self.sample.ceil()).mean())

    def draw(self, use: int, *shape: int) -> Tensor:
        """(G, *shape), read-only: normals for WEIGHTS and LATENTS, else uniforms on [0, 1)."""
        windows, offsets = self._windows(use, math.prod(shape)), self.row[:, 3 * self.batch + use]
        if self.device.type == "cpu" and len(self.recipes) == 1:
            return windows[int(offsets)].view(1, *shape)  # no copy
        return windows[offsets].reshape(-1, *shape)

    def array(self, use: int, *shape: int) -> np.ndarray:
        """`draw` for a lone model on the CPU, at a fraction of the cost of PyTorch's calls."""
        size = math.prod(shape)
        if (use, size) not in self._arrays:
            self._arrays[use, size] = self._windows(use, size).numpy()
        return self._arrays[use, size][self._lone_row[3 * self.batch + use]].reshape(shape)

    def address(self, use: int, size: int) -> int:
        """Where that array starts."""
        offset = int(self._lone_row[3 * self.batch + use])
        return self._windows(use, size).data_ptr() + 4 * STRIDE * offset

    @functools.cached_property
    def _lone_row(self) -> np.ndarray:
        return self.row.numpy()[0]

    def _windows(self, use: int, size: int) -> Tensor:
        if (use, size) not in self._pools:
            fill = torch.randn if use in (WEIGHTS, LATENTS) else torch.rand
            generator = torch.Generator().manual_seed(use)
            pool = fill(size + OFFSETS * STRIDE, generator=generator, dtype=torch.float32)
            self._pools[use, size] = lasting_copy(pool, self.device).unfold(0, size, STRIDE)
        return self._pools[use, size]


def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("epoch", seed, epoch)).permutation(count)


def _all_shifts(images: Tensor, shape: Sequence[int] | None, shift: int) -> Tensor:
    """A view (image, row shift, column shift, channel, height, width); zeros move in at edges."""
    channels, height, width = picture_shape(shape, "Shifting")
    padded = F.pad(images.reshape(-1, channels, height, width), (shift,) * 4)
    return padded.unfold(2, height, 1).unfold(3, width, 1).permute(0, 2, 3, 1, 4, 5)
