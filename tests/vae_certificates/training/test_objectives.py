"""Each objective against its formula, written again in NumPy from the paper."""

import itertools

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from vae_certificates.training import BOUND_OBJECTIVES, PRIOR_OBJECTIVES, Recipe
from vae_certificates.training.feed import LATENTS, WEIGHTS
from vae_certificates.training.objectives import bound_objective, marginal_rate
from vae_certificates.training.stack import Stack

N, DELTA, BETA, P_MIN, ATTENUATION = 900, 0.025, 0.3, 0.01, 0.2
SIGMA, NOISE = np.array([0.02, 0.05]), np.array([0.021, 0.046])


def perceptron(weights, x):
    w1, b1, w2, b2, w3, b3 = weights
    return np.maximum(np.maximum(x @ w1.T + b1, 0) @ w2.T + b2, 0) @ w3.T + b3


def formula(name, mu, rho, centre, draws, x, latent_noise, images):
    """In nats per image. The weights are lists of twelve arrays: the encoder's six come first."""
    s = np.exp(rho)
    w = [m + s[index // 6] * draw for index, (m, draw) in enumerate(zip(mu, draws, strict=True))]
    mean, log_sd = np.split(perceptron(w[:6], x), 2, axis=1)
    sd = np.exp(log_sd)
    z = mean + sd * latent_noise
    p = special.expit(perceptron(w[6:], z))
    if name in BOUND_OBJECTIVES:
        p = p.clip(P_MIN, 1 - P_MIN)
    losses = -(x * np.log(p) + (1 - x) * np.log(1 - p)).sum(1)
    if name == "beta-vae":
        return losses.mean() + BETA * ((mean**2 + sd**2 - 1 - np.log(sd**2)) / 2).sum(1).mean()
    if name == "marginal-kl":
        q = stats.norm.pdf(z[:, None], mean, sd).prod(-1)
        others = (q.sum(1) - q.diagonal()) / (len(x) - 1)
        aggregate = (q.diagonal() + (images - 1) * others) / images
        return losses.mean() + BETA * np.log(aggregate / stats.norm.pdf(z).prod(1)).mean()

    c = x.shape[1] * np.log(1 / P_MIN)
    risk, log_term = losses.mean() / c, np.log(2 * np.sqrt(N) / DELTA)
    squares = [((m - m0) ** 2).sum() for m, m0 in zip(mu, centre, strict=True)]
    distance = ATTENUATION * np.reshape(squares, (2, 6)).sum(1)
    spread = np.reshape([m.size for m in mu], (2, 6)).sum(1) * (
        s**2 / SIGMA**2 + np.log(SIGMA**2 / s**2) - 1
    )
    kl = (distance / (2 * SIGMA**2) + spread / 2).sum()
    price = (kl + log_term) / (2 * N)
    roots = np.sqrt(distance / (4 * SIGMA**2 * N) + spread / (4 * N) + log_term / (2 * N))
    bounds = {
        "two-roots": risk + roots.sum(),
        "mcallester": risk + np.sqrt(price),
        "quadratic": (np.sqrt(price) + np.sqrt(risk + price)) ** 2,
        "product": 1 - np.exp(np.log(1 - losses / c).mean() - (kl + np.log(1 / DELTA)) / N),
    }
    return c * bounds[name]


@pytest.mark.parametrize("name", PRIOR_OBJECTIVES + BOUND_OBJECTIVES)
def test_the_step_has_the_formulas_value_and_gradient(name, confident_vae, bars):
    bound = name in BOUND_OBJECTIVES
    noise = {"sigma": tuple(SIGMA)} if bound else {"weight_noise": tuple(NOISE)}
    settings = {"beta": BETA, "n_bound": N, "delta": DELTA, "attenuation": ATTENUATION, **noise}
    recipe = Recipe(name, steps=1, batch_size=12, p_min=P_MIN, engine="autograd", **settings)
    stack = Stack([confident_vae], [recipe], torch.from_numpy(bars))
    state, feed, rng = stack.state, stack.feed, np.random.default_rng(0)
    feed.row.copy_(feed.plan(0)[0])
    state.position += torch.tensor(rng.normal(scale=0.01, size=state.position.shape))
    state.rho.copy_(torch.tensor(NOISE).log())

    def arrays(vector):
        return [part.numpy() for part in state.layout.unflatten(vector.double()).values()]

    def expected(weight_change, rho_change):
        return formula(
            name,
            arrays(state.mean(0).double() + torch.tensor(weight_change)),
            np.log(NOISE) + rho_change,
            [p.detach().double().numpy() for p in confident_vae.parameters()],
            arrays(feed.draw(WEIGHTS, state.layout.size)[0]),
            feed.x()[0].double().numpy(),
            feed.draw(LATENTS, 12, 4)[0].double().numpy(),
            len(bars),
        )

    learnt = [tensor[0] for tensor in state.learnt]
    value = stack.engine.objective(*learnt, measure=False)
    assert float(value) == pytest.approx(expected(0.0, 0.0), rel=1e-5)

    stack.engine.differentiate(measure=False)
    h = 1e-7
    for direction in rng.normal(size=(3, state.layout.size)):
        slope = (expected(h * direction, 0) - expected(-h * direction, 0)) / (2 * h)
        assert state.gradients[0][0].numpy() @ direction == pytest.approx(slope, rel=1e-3)
    if bound:
        slopes = [(expected(0.0, h * e) - expected(0.0, -h * e)) / (2 * h) for e in np.eye(2)]
        np.testing.assert_allclose(state.gradients[1][0], slopes, rtol=1e-3)


def test_the_marginal_rate_integrates_to_the_aggregate_posteriors_kl():
    mean, sd = np.array([-1.0, 0.3, 1.5]), np.array([0.5, 0.9, 0.6])

    def integrand(z):
        q = stats.norm.pdf(z, mean, sd).mean()
        return q * np.log(q / stats.norm.pdf(z))

    nodes, weights = np.polynomial.hermite_e.hermegauss(100)
    z = torch.tensor(mean + sd * nodes[:, None])[..., None]
    rates = marginal_rate(z, torch.tensor(mean)[:, None], torch.tensor(np.log(sd))[:, None], 3)
    estimate = rates.mean(1).numpy() @ weights / weights.sum()
    assert estimate == pytest.approx(integrate.quad(integrand, -9, 9)[0], rel=1e-6)


def test_batches_estimate_the_aggregate_density_without_bias():
    z, mean, log_sd = torch.tensor(np.random.default_rng(0).normal(size=(3, 6, 1)))
    batches = [[0, *others] for others in itertools.combinations(range(1, 6), 2)]
    ratios = [marginal_rate(z[b], mean[b], log_sd[b], 6)[0].exp() for b in batches]
    expected = stats.norm.pdf(z[0], mean, log_sd.exp()).mean() / stats.norm.pdf(z[0, 0])
    assert np.mean(ratios) == pytest.approx(expected)


def test_the_product_objective_survives_an_image_at_the_largest_loss():
    losses = torch.tensor([1.0, 0.1], requires_grad=True)
    value = bound_objective("product", losses, torch.ones(2), torch.tensor(99.0), torch.tensor(0.1))
    (gradient,) = torch.autograd.grad(value, losses)
    assert gradient.isfinite().all()
    assert gradient[1] > 0
