"""Single steps on a device against the CPU's, layer by layer, and proof that this finds faults.

A curve of losses hides a wrong step, the more so in bfloat16. So both sides start each step from
the same numbers, and what is compared is each layer's gradient and each layer's move.
"""

from dataclasses import replace

import pytest
import torch

from vae_certificates.model import build_vae
from vae_certificates.training import BOUND_OBJECTIVES, PRIOR_OBJECTIVES, Recipe
from vae_certificates.training.stack import Stack

BASE = Recipe(
    steps=8, batch_size=50, decay="linear", dropout=0.2, shift=1, n_bound=900, attenuation=1e-3
)
TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}


def stacks(vae, bars, recipe, device, models=2):
    recipes = [replace(recipe, seed=seed) for seed in range(models)]
    images = torch.from_numpy(bars)
    return [Stack([vae] * models, recipes, images.to(place), (5, 6)) for place in (device, "cpu")]


def take_step(stack, step):
    """The gradient and the move of each model's every layer, and of its noise."""
    state = stack.state
    before = [tensor.clone() for tensor in state.learnt]
    stack.feed.row.copy_(stack.feed.plan(0)[step])
    state.step_size.fill_(stack.recipe.step_size(step))
    with torch.no_grad():
        stack.engine.step(True) if stack.graph is None else stack.graph.replay()
    moves = [after - start for after, start in zip(state.learnt, before, strict=True)]
    return [
        part.to("cpu", copy=True)
        for weights, *noise in (state.gradients, moves)
        for model, row in enumerate(weights)
        for part in (*state.layout.unflatten(row).values(), *(each[model] for each in noise))
    ]


def disagreement(tested, reference):
    """The relative error of the worst layer.

    It is the median over steps: a rounding can switch a ReLU in one step, but a fault is in all.
    """
    errors = []
    for step in range(reference.recipe.steps):
        for ours, theirs in zip(tested.state.changing(), reference.state.changing(), strict=True):
            ours.copy_(theirs)
        pairs = zip(take_step(tested, step), take_step(reference, step), strict=True)
        errors.append([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs])
    return float(torch.tensor(errors).median(0).values.max())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("objective", [*PRIOR_OBJECTIVES, *BOUND_OBJECTIVES, "authors"])
@pytest.mark.parametrize(
    ("precision", "models"), [("float32", 2), ("bfloat16", 1), ("bfloat16", 2)]
)
def test_a_devices_steps_are_the_cpus(vae, bars, objective, precision, models, device):
    changes = {"objective": objective}
    if objective == "authors":
        vae = build_vae(30, hidden=24, latents=4, activation="tanh")
        changes = {"objective": "quadratic", "posterior_noise": "per-weight", "attenuate": "kl"}
    recipe = replace(BASE, precision=precision, **changes)
    tested, reference = stacks(vae, bars, recipe, device, models)
    assert (tested.graph is not None) == (device == "cuda")
    if device == "cpu":  # other kernels, which sum in another order, as a GPU's do
        tested.engine.differentiate = without_onednn(tested.engine.differentiate)
    assert disagreement(tested, reference) < TOLERANCE[precision]


def without_onednn(differentiate):
    def changed(measure):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.backends.mkldnn, "enabled", False)
            differentiate(measure)

    return changed


def scale_a_layer(stack):
    sound = stack.engine.encoder.backward

    def backward(*args, **kwargs):
        sound(*args, **kwargs)
        stack.engine.encoder.gradients[1][0].mul_(1.03)

    stack.engine.encoder.backward = backward


def keep_the_first_batch(stack):
    first = stack.feed.plan(0)[0]
    stack.feed.plan = lambda _: [first] * stack.recipe.steps


FAULTS = {
    "one layer's gradient is 3% too large": scale_a_layer,
    "the batch is stale": keep_the_first_batch,
    "the step size is stale": lambda s: setattr(s, "recipe", replace(s.recipe, decay="constant")),
    "the KL does not pull": lambda stack: stack.state.stiffness.zero_(),
    "dropout has no gain": lambda stack: stack.engine.drop_gain.fill_(1),
    "one model has another's n": lambda stack: stack.state.n[1].mul_(2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_bfloat16_step_is_caught(vae, bars, fault):
    recipe = replace(BASE, objective="quadratic", precision="bfloat16")
    tested, reference = stacks(vae, bars, recipe, "cpu")
    FAULTS[fault](tested)
    assert disagreement(tested, reference) > 2 * TOLERANCE["bfloat16"]
