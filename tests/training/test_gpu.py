"""The GPU path: first what can be checked without a GPU, then the tests that need one."""

import contextlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vae_certificates.training import (
    BOUND_OBJECTIVES,
    PRIOR_OBJECTIVES,
    Job,
    Recipe,
    train,
    train_stack,
)
from vae_certificates.training.cuda_graph import capture
from vae_certificates.training.stack import Stack

OBJECTIVES = PRIOR_OBJECTIVES + BOUND_OBJECTIVES
SHAPE = (5, 6)
BASE = Recipe(
    steps=60,
    batch_size=20,
    decay="cosine",
    dropout=0.2,
    shift=1,
    binarise=True,
    n_bound=900,
    attenuation=1e-4,
    precision="float32",
)


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded kernels on the recorded memory.

    Python does not run again, so a value that was read back or a tensor that was rebound is stale.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        no_kernel = operator is torch.ops.aten._fused_adam_.tensor_lr and args[0][0].is_meta
        result = None if no_kernel else operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            if operator.is_view:
                continue
            result = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.detach().copy_(new)


@pytest.mark.parametrize(
    ("objective", "models", "precision"),
    [(objective, 3, "float32") for objective in OBJECTIVES]
    + [("beta-vae", 1, "float32"), ("quadratic", 1, "bfloat16")],
)
def test_the_step_stays_on_the_device(vae, objective, models, precision):
    """The meta device has no values, so reading one back raises an error."""
    recipe = replace(BASE, objective=objective, precision=precision, steps=1)
    images = torch.empty(230, 30, device="meta")
    stack = Stack([vae] * models, [recipe] * models, images, SHAPE)
    with Tape():
        assert stack.run_block(0).shape == (models, 6)  # like a warm-up, this fills the pools
    with torch.no_grad(), Tape() as tape:
        stack.step(measure=True)
    assert len(tape.calls) > 50
    for operator, *tensors in tape.calls:
        assert torch.Tag.nondeterministic_seeded not in operator.tags
        devices = {t.device.type for t in tree_leaves(tensors) if isinstance(t, torch.Tensor)}
        assert devices == {"meta"}, operator


@pytest.mark.parametrize("objective", ["beta-vae", "marginal-kl", "quadratic"])
def test_replaying_a_captured_step_equals_running_it(vae, bars, objective, monkeypatch):
    recipes = [replace(BASE, objective=objective, seed=seed, steps=20) for seed in range(2)]
    images = torch.from_numpy(0.8 * bars + 0.1)
    eager, replayed = (Stack([vae] * 2, recipes, images, SHAPE) for _ in range(2))
    stand_ins = {
        "CUDAGraph": Tape,
        "graph": lambda tape, stream: tape,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "Stream": Mock(),
        "current_stream": Mock(),
    }
    with monkeypatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        changing = replayed.state.changing()
        replayed.graph = capture(lambda: replayed.step(True), changing, images.device)
    torch.testing.assert_close(replayed.run_block(0), eager.run_block(0), rtol=0, atol=0)
    torch.testing.assert_close(changing, eager.state.changing(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("models", [1, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-3), ("bfloat16", 3e-2)])
def test_a_gpu_trains_as_the_cpu_does(vae, bars, objective, models, precision, tolerance):
    recipes = [replace(BASE, objective=objective, seed=seed) for seed in range(models)]
    jobs = [Job(vae, replace(recipe, precision=precision)) for recipe in recipes]
    results = train_stack(jobs, bars, shape=SHAPE, device="cuda")
    for recipe, result in zip(recipes, results, strict=True):
        assert "CUDA graph" in result.method
        expected = train(vae, bars, recipe, shape=SHAPE, device="cpu")
        for name in ("objective", "loss"):
            np.testing.assert_allclose(result.curves[name], expected.curves[name], rtol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("network", ["vae", "own_vae"])
def test_a_gpu_resumes(network, bars, tmp_path, request):
    def stop(_):
        raise KeyboardInterrupt

    vae, before = request.getfixturevalue(network), torch.cuda.get_rng_state()
    options = {"shape": SHAPE, "device": "cuda", "checkpoint_seconds": 0, "monitor": bars}
    with pytest.raises(KeyboardInterrupt):
        train(vae, bars, BASE, checkpoint=tmp_path, progress=stop, **options)
    resumed = train(vae, bars, BASE, checkpoint=tmp_path, **options)
    torch.testing.assert_close(resumed.weights, train(vae, bars, BASE, **options).weights)
    assert torch.equal(torch.cuda.get_rng_state(), before)
