"""The compiled step against autograd and PyTorch's Adam. It runs, more slowly, without AVX-512."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from gibbsvi.runs import InputError
from vae_certificates.data import strokes
from vae_certificates.likelihoods import Bernoulli
from vae_certificates.model import build_vae
from vae_certificates.training import (
    BOUND_OBJECTIVES,
    PRIOR_OBJECTIVES,
    Diverged,
    Job,
    Recipe,
    train,
    train_stack,
)
from vae_certificates.training.engines.compiled.marginal import marginal_slopes
from vae_certificates.training.engines.compiled.pixels import pixel_kernel
from vae_certificates.training.feed import DROPOUT
from vae_certificates.training.objectives import marginal_rate
from vae_certificates.training.stack import Stack

BASE = Recipe(
    steps=1,
    batch_size=22,
    beta=0.3,
    sigma=(0.02, 0.05),
    n_bound=900,
    attenuation=0.01,
    engine="compiled",
)


def both(vae, images, recipe):
    """Two stacks in mid-training, so that every term has a gradient and Adam a history."""
    stacks = []
    for engine in ("compiled", "autograd"):
        stack = Stack([vae], [replace(recipe, engine=engine)], torch.from_numpy(images))
        stack.feed.row.copy_(stack.feed.plan(0)[0])
        state, generator = stack.state, torch.Generator().manual_seed(0)
        state.position += 0.003 * torch.randn(state.position.shape, generator=generator)
        state.rho += torch.tensor([0.002, -0.003])
        state.step_size.fill_(0.01)
        for moment, count in zip(state.second_moments, state.counts, strict=True):
            moment += 1e-6
            count += 7
        stacks.append(stack)
    return stacks


def assert_same_step(compiled, readable):
    """The first moments start at zero, so they end as a tenth of the gradient."""
    results = []
    for stack in (compiled, readable):
        state = stack.state
        before = [tensor.clone() for tensor in state.learnt]
        stack.engine.step(measure=True)
        moves = [now - then for now, then in zip(state.learnt, before, strict=True)]
        results.append(
            [
                part
                for group in (state.first_moments, state.second_moments, moves)
                for part in (*state.layout.unflatten(group[0][0]).values(), *group[1:])
            ]
        )
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert compiled.state.counts == readable.state.counts
    measures = compiled.engine.measures, readable.engine.measures
    torch.testing.assert_close(*measures, rtol=2e-5, atol=0)


@pytest.mark.parametrize("objective", PRIOR_OBJECTIVES + BOUND_OBJECTIVES)
@pytest.mark.parametrize("clamp", ["auto", "leaky"])
def test_gradients_update_and_measures(confident_vae, bars, objective, clamp):
    grey = np.where(np.arange(30) % 3, bars, 0.999 * bars + 0.0005).astype(np.float32)
    assert_same_step(*both(confident_vae, grey, replace(BASE, objective=objective, clamp=clamp)))


def test_a_prior_under_weight_noise_on_binarised_images(vae, bars):
    recipe = replace(BASE, weight_noise=(0.03, 0.01), binarise=True)
    assert_same_step(*both(vae, 0.7 * bars, recipe))


@pytest.mark.parametrize("objective", ["beta-vae", "quadratic"])
def test_dropout_given_the_same_masks(vae, bars, objective):
    compiled, readable = both(vae, bars, replace(BASE, objective=objective, dropout=0.3))
    masks = (compiled.feed.draw(DROPOUT, 4, 22, 24)[0] >= 0.3) / 0.7
    layers = [m for m in readable.engine.vae.modules() if isinstance(m, nn.Dropout)]
    for layer, mask in zip(layers, masks, strict=True):
        layer.register_forward_hook(lambda _, args, __, mask=mask: args[0] * mask)
    assert_same_step(compiled, readable)


@pytest.mark.parametrize("objective", ["beta-vae", "two-roots"])
def test_the_papers_network_on_mostly_blank_images(objective):
    images = strokes(200, seed=0) * np.linspace(0.2, 1, 784, dtype=np.float32)
    images[::9] = 0
    stacks = both(build_vae(784), images, replace(BASE, objective=objective, batch_size=100))
    assert 0 < stacks[0].feed.ink() < 0.2
    assert_same_step(*stacks)


@pytest.mark.parametrize(
    ("pixels", "hidden", "latents", "settings"),
    [
        (7, 13, 1, {"batch_size": 3, "objective": "product"}),
        (163, 209, 9, {"batch_size": 6, "weight_noise": 0.01}),
    ],
)
def test_sizes_that_fill_no_whole_vector(pixels, hidden, latents, settings):
    images = (np.random.default_rng(0).random((50, pixels)) < 0.15).astype(np.float32)
    vae = build_vae(pixels, hidden=hidden, latents=latents)
    assert_same_step(*both(vae, images, replace(BASE, **settings)))


def test_adams_epsilon_where_the_gradient_vanishes(vae, bars):
    stacks = both(vae, 0 * bars, BASE)  # so the first matrix has no gradient
    for stack in stacks:
        stack.state.first_moments[0].fill_(1e-9)
        stack.state.second_moments[0].fill_(1e-18)
    assert_same_step(*stacks)


@pytest.mark.parametrize("rule", ["none", "hard", "leaky"])
def test_losses_of_large_images_at_any_logit(rule):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 3300, generator=generator) * torch.tensor([[0], [1], [10], [1e4]])
    x, error = torch.rand(4, 3300, generator=generator), torch.empty(4, 3300)
    losses = torch.empty(4)
    likelihood = Bernoulli(1e-4)
    kernel = pixel_kernel(4, 3300, rule, likelihood.limit)
    kernel(*(tensor.data_ptr() for tensor in (logits, x, error, losses)))
    exact = logits.double().requires_grad_()
    (slopes,) = torch.autograd.grad(likelihood.training_loss(exact, x.double(), rule).sum(), exact)
    expected = likelihood.loss(exact, x.double()).detach()
    torch.testing.assert_close(losses.double(), expected, rtol=3e-6, atol=0)
    torch.testing.assert_close(error.double(), slopes, rtol=0, atol=3e-7)


@pytest.mark.parametrize("log_sd", [0, -2, -7])
def test_the_marginal_kl_from_overlapping_to_distinct_codes(log_sd):
    generator = torch.Generator().manual_seed(0)
    mean, scale, noise = torch.randn(3, 9, 4, generator=generator)
    given = [mean + (log_sd + scale / 3).exp() * noise, mean, log_sd + scale / 3]
    inputs = [tensor.double().requires_grad_() for tensor in given]
    rates = marginal_rate(*inputs, images=50)
    value, *slopes = marginal_slopes(*(tensor.numpy() for tensor in given), images=50)
    assert value == pytest.approx(rates.mean().item(), rel=1e-8)
    for actual, expected in zip(slopes, torch.autograd.grad(rates.sum(), inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("objective", ["beta-vae", "marginal-kl", "two-roots"])
def test_it_ends_where_autograd_does_and_resumes_exactly(vae, bars, objective, tmp_path):
    recipe = replace(BASE, objective=objective, steps=120, shift=1, decay="cosine")
    compiled, readable = (
        train(vae, bars, replace(recipe, engine=engine), shape=(5, 6), device="cpu")
        for engine in ("compiled", "autograd")
    )
    assert compiled.method.startswith("compiled")
    for name, curve in readable.curves.items():
        np.testing.assert_allclose(compiled.curves[name], curve, rtol=1e-3, err_msg=name)

    def interrupt(_):
        raise KeyboardInterrupt

    settings = {"shape": (5, 6), "device": "cpu", "checkpoint": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(vae, bars, recipe, progress=interrupt, **settings)
    resumed = train(vae, bars, recipe, **settings)
    torch.testing.assert_close(resumed.weights, compiled.weights, rtol=0, atol=0)
    assert resumed.noise == compiled.noise


def test_divergence_is_reported(vae, bars):
    with pytest.raises(Diverged, match="overflowed"):
        train(vae, bars, replace(BASE, steps=500, learning_rate=100), device="cpu")


def test_several_jobs_are_trained_in_turn(vae, bars):
    recipes = [replace(BASE, steps=20, beta=beta) for beta in (0.1, 1)]
    together = train_stack([Job(vae, recipe) for recipe in recipes], bars, device="cpu")
    for recipe, outcome in zip(recipes, together, strict=True):
        alone = train(vae, bars, recipe, device="cpu")
        torch.testing.assert_close(outcome.weights, alone.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"precision": "bfloat16"}, "runs in float32"), ({"batch_size": 5000}, "takes batches")],
)
def test_what_it_cannot_do_is_refused(vae, bars, change, cause):
    with pytest.raises(InputError, match=f"compiled engine {cause}"):
        train(vae, bars, replace(BASE, **change), device="cpu")
