"""The GPU path: what can be checked of it without a GPU, then trainings on each device.

Those are marked `gpu` for CUDA. They also run on the CPU, so that the tests are known to work.
"""

import contextlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vae_certificates.devices import own_random_state
from vae_certificates.model import VAE, GaussianEncoder, build_vae
from vae_certificates.training import (
    BOUND_OBJECTIVES,
    PRIOR_OBJECTIVES,
    Job,
    Recipe,
    train,
    train_stack,
)
from vae_certificates.training.engines.autograd import AutogradEngine
from vae_certificates.training.engines.cuda_graph import capture
from vae_certificates.training.stack import Stack

OBJECTIVES = PRIOR_OBJECTIVES + BOUND_OBJECTIVES
SHAPE = (5, 6)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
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
AUTHORS = replace(BASE, objective="quadratic", posterior_noise="per-weight", attenuate="kl")
AUTOGRAD = AutogradEngine, "it stands in"
TANH = build_vae(SHAPE, hidden=24, latents=4, activation="tanh")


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


def case(vae, objective):
    return (TANH, AUTHORS) if objective == "authors" else (vae, replace(BASE, objective=objective))


@pytest.mark.parametrize(
    ("objective", "models", "precision"),
    [(objective, 3, "float32") for objective in OBJECTIVES]
    + [("beta-vae", 1, "float32"), ("quadratic", 1, "bfloat16"), ("authors", 3, "bfloat16")],
)
def test_the_step_stays_on_the_device(vae, objective, models, precision):
    """The meta device has no values, so reading one back raises an error."""
    vae, recipe = case(vae, objective)
    recipe = replace(recipe, precision=precision, steps=1)
    images = torch.empty(230, 30, device="meta")
    stack = Stack([vae] * models, [recipe] * models, images, SHAPE)
    with Tape():
        assert stack.run_block(0).shape == (models, 6)  # like a warm-up, this fills the pools
    with torch.no_grad(), Tape() as tape:
        stack.engine.step(measure=True)
    assert_on_the_device(tape)


def assert_on_the_device(tape):
    assert len(tape.calls) > 50
    for operator, *tensors in tape.calls:
        assert torch.Tag.nondeterministic_seeded not in operator.tags
        devices = {t.device.type for t in tree_leaves(tensors) if isinstance(t, torch.Tensor)}
        assert devices == {"meta"}, operator


@pytest.mark.parametrize("objective", ["beta-vae", "marginal-kl", "quadratic", "authors"])
def test_replaying_a_captured_step_equals_running_it(vae, bars, objective, monkeypatch):
    vae, recipe = case(vae, objective)
    recipes = [replace(recipe, seed=seed, steps=20) for seed in range(2)]
    images = torch.from_numpy(0.8 * bars + 0.1)
    eager, replayed = (Stack([vae] * 2, recipes, images, SHAPE) for _ in range(2))
    assert_same_when_replayed(eager, replayed, monkeypatch)


def assert_same_when_replayed(eager, replayed, monkeypatch):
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
        replayed.graph = capture(lambda: replayed.engine.step(True), changing, replayed.device)
    torch.testing.assert_close(replayed.run_block(0), eager.run_block(0), rtol=0, atol=0)
    torch.testing.assert_close(changing, eager.state.changing(), rtol=0, atol=0)


def residual_case(likelihood):
    vae = build_vae(
        SHAPE, "residual", hidden=8, latents=3, activation="silu", likelihood=likelihood
    )
    changes = {"steps": 6, "dropout": 0, "warm_up": 0.5, "training_samples": 3, "batch_size": 4}
    return vae, replace(BASE, likelihood=likelihood, binarise=likelihood == "bernoulli", **changes)


@pytest.mark.parametrize("likelihood", ["bernoulli", "discretised-logistic"])
def test_the_autograd_step_of_a_built_in_network_can_be_captured(bars, likelihood, monkeypatch):
    vae, recipe = residual_case(likelihood)
    stack = Stack([vae], [recipe], torch.empty(230, 30, device="meta"), SHAPE)
    for _ in range(2):  # the first fills the pools
        with torch.no_grad(), Tape() as tape:
            stack.engine.step(measure=True)
    assert stack.engine.capturable
    assert_on_the_device(tape)
    eager, replayed = (Stack([vae], [recipe], torch.from_numpy(0.8 * bars), SHAPE) for _ in "ab")
    for each in (eager, replayed):  # a lone model's draws are read back on the CPU alone
        each.feed.device = Mock(type="cuda")
        monkeypatch.setattr("vae_certificates.training.feed.lasting_copy", lambda pool, _: pool)
    assert_same_when_replayed(eager, replayed, monkeypatch)


def test_own_modules_and_dropout_are_never_captured(own_vae, bars):
    conv, images = build_vae(SHAPE, "conv", hidden=8), torch.from_numpy(bars)
    for vae, changes in ((own_vae, {}), (conv, {"dropout": 0.1}), (conv, {"engine": "autograd"})):
        assert not Stack([vae], [Recipe(**changes)], images).engine.capturable


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("likelihood", ["bernoulli", "discretised-logistic"])
def test_a_graph_trains_for_the_likelihood_as_the_cpu_does(bars, likelihood, device):
    vae, recipe = residual_case(likelihood)
    recipe = replace(recipe, steps=20, early_stopping=0.1)
    result = train(vae, 0.8 * bars, recipe, shape=SHAPE, device=device)
    expected = train(vae, 0.8 * bars, replace(recipe, engine="autograd"), shape=SHAPE, device="cpu")
    assert ("CUDA graph" in result.method) == (device == "cuda")
    np.testing.assert_allclose(result.curves["loss"], expected.curves["loss"], rtol=5e-3)


@pytest.mark.parametrize("models", [1, 3])
@pytest.mark.parametrize("sizes", [(784, 400, 50), (31, 13, 3)])
def test_every_row_of_the_bfloat16_weights_is_aligned(models, sizes):
    vae = build_vae(sizes[0], hidden=sizes[1], latents=sizes[2])
    recipes = [Recipe(steps=1, precision="bfloat16")] * models
    step = Stack([vae] * models, recipes, torch.zeros(5, sizes[0])).engine
    views = tree_leaves([(part.layers, part.gradients) for part in (step.encoder, step.decoder)])
    assert len(views) == 24
    for view in views:
        assert view.dtype == torch.bfloat16
        assert [view.data_ptr() % 16, 2 * view.stride(0) % 16, 2 * view.stride(1) % 16] == [0] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", [*OBJECTIVES, "authors"])
def test_a_stack_on_a_device_trains_as_lone_models_on_the_cpu(vae, bars, objective, device):
    vae, recipe = case(vae, objective)
    recipes = [replace(recipe, seed=seed) for seed in range(2)]
    results = train_stack([Job(vae, each) for each in recipes], bars, shape=SHAPE, device=device)
    for recipe, result in zip(recipes, results, strict=True):
        assert ("CUDA graph" in result.method) == (device == "cuda")
        expected = train(vae, bars, recipe, shape=SHAPE, device="cpu")
        for name in ("objective", "loss"):
            np.testing.assert_allclose(result.curves[name], expected.curves[name], rtol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("direction", [1, -1])
def test_a_checkpoint_moves_between_devices(bars, tmp_path, device, direction):
    """On the CPU, another engine stands in for the other device."""

    def stop(_):
        raise KeyboardInterrupt

    first, second = [device, "cpu"][::direction]
    recipe, options = replace(AUTHORS, dropout=0), {"shape": SHAPE, "checkpoint_seconds": 0}
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr("vae_certificates.training.stack.choose_engine", lambda *_: AUTOGRAD)
        with pytest.raises(KeyboardInterrupt):
            train(TANH, bars, recipe, device=first, checkpoint=tmp_path, progress=stop, **options)
    moved = train(TANH, bars, recipe, device=second, checkpoint=tmp_path, **options)
    assert moved.notices[0].startswith("Up to step 50 training ran on")
    unbroken = train(TANH, bars, recipe, device="cpu", **options)
    torch.testing.assert_close(moved.weights, unbroken.weights, rtol=0, atol=1e-3)
    torch.testing.assert_close(moved.noise_of_each, unbroken.noise_of_each, rtol=1e-3, atol=0)


class Rows(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind):
        super().__init__()
        self.recurrent, self.out = kind(6, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 6)

    def forward(self, x):
        return self.out(self.recurrent(x.view(-1, *SHAPE))[0][:, -1])


def recurrent_vae(kind):
    with own_random_state(torch.device("cpu"), 0):
        return VAE(GaussianEncoder(Rows(kind)), nn.Linear(3, 30))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("network", "objective"),
    [("conv", "beta-vae"), ("conv", "quadratic"), ("own", "quadratic"), ("lstm", "quadratic")],
)
def test_other_networks_train_on_a_device_as_on_the_cpu(own_vae, bars, network, objective, device):
    """Dropout masks differ between devices, so these are trainings in which dropout is off."""
    conv = build_vae(SHAPE, "conv", hidden=8, latents=3)
    vae = {"conv": conv, "own": own_vae, "lstm": recurrent_vae(nn.LSTM)}[network]
    recipe = replace(BASE, objective=objective, steps=15, dropout=0, attenuation=1e-6)
    result, expected = (
        train(vae, bars, recipe, shape=SHAPE, device=place, monitor=bars)
        for place in (device, "cpu")
    )
    assert device in result.method
    start, ours, theirs = (
        torch.cat([weights[name].flatten() for name, _ in vae.named_parameters()])
        for weights in (vae.state_dict(), result.weights, expected.weights)
    )
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()
    np.testing.assert_allclose(result.curves["loss"], expected.curves["loss"], rtol=2e-3)


class AsOnCudnn(nn.GRU):
    """Stands in for cuDNN, whose backward pass needs a forward pass in training mode."""

    def forward(self, x):
        def refuse(_):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        output, state = super().forward(x)
        if torch.backends.cudnn.enabled and not self.training and output.requires_grad:
            output.register_hook(refuse)
        return output, state


def test_a_recurrent_posterior_trains_in_evaluation_mode(bars):
    with pytest.raises(RuntimeError, match="training mode"):
        recurrent_vae(AsOnCudnn).eval().encoder(torch.from_numpy(bars))[0].sum().backward()
    recipe = Recipe("quadratic", steps=3, n_bound=900)
    undropped = recurrent_vae(nn.GRU)
    undropped.encoder.network.recurrent.dropout = 0.0
    results = [train(vae, bars, recipe) for vae in (recurrent_vae(AsOnCudnn), undropped)]
    torch.testing.assert_close(results[0].weights, results[1].weights)
    assert torch.backends.cudnn.enabled


@pytest.fixture
def chosen():
    """After these, PyTorch's older queries about TF32 raise an error."""
    settings = [
        (torch.backends.cuda.matmul, "tf32"),
        (torch.backends.cudnn.conv, "ieee"),
        (torch.backends.cudnn.rnn, "tf32"),
        (torch.backends.mkldnn.matmul, "bf16"),
    ]
    before = [(backend, backend.fp32_precision) for backend, _ in settings]
    for backend, precision in settings:
        backend.fp32_precision = precision
    yield settings
    for backend, precision in before:
        backend.fp32_precision = precision


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", ["mlp", "conv", "lstm"])
def test_a_users_fp32_precision_is_no_obstacle_and_is_kept(bars, network, device, chosen):
    vae = recurrent_vae(nn.LSTM) if network == "lstm" else build_vae(SHAPE, network, hidden=8)
    recipe = Recipe("quadratic", steps=2, n_bound=900)
    assert train(vae, bars, recipe, device=device, monitor=bars).steps == 2
    assert [(backend, backend.fp32_precision) for backend, _ in chosen] == chosen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", ["vae", "own_vae"])
def test_a_device_resumes(network, device, bars, tmp_path, request):
    def stop(_):
        raise KeyboardInterrupt

    random_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    vae, before = request.getfixturevalue(network), random_state()
    options = {"shape": SHAPE, "device": device, "checkpoint_seconds": 0, "monitor": bars}
    with pytest.raises(KeyboardInterrupt):
        train(vae, bars, BASE, checkpoint=tmp_path, progress=stop, **options)
    resumed = train(vae, bars, BASE, checkpoint=tmp_path, **options)
    torch.testing.assert_close(resumed.weights, train(vae, bars, BASE, **options).weights)
    assert torch.equal(random_state(), before)
