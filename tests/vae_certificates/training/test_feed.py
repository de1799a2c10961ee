import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from vae_certificates.training import Recipe
from vae_certificates.training.feed import BLOCK, LATENTS, WEIGHTS, Feed


def served(images, recipe, take, shape=None, blocks=1):
    feed = Feed(torch.as_tensor(images, dtype=torch.float32), shape, [recipe])
    taken = []
    for block in range(blocks):
        for row in feed.plan(block):
            feed.row.copy_(row)
            taken.append(take(feed)[0].numpy().copy())
    return np.array(taken)


@pytest.mark.parametrize("count", [6, 35, 350])
def test_each_epoch_shows_each_image_once_in_a_new_order(count):
    images = np.arange(count)[:, None]
    epochs = served(images, Recipe(batch_size=7), Feed.x, blocks=3).reshape(-1, count)
    assert (np.sort(epochs, axis=1) == np.arange(count)).all()
    assert (epochs[0] != epochs[1]).any()


def test_shifts_move_all_channels_together_and_fill_with_zeros():
    picture = np.arange(1, 41.0).reshape(2, 4, 5)
    recipe = Recipe(batch_size=40, shift=1, shift_probability=0.6)
    seen = served(picture.reshape(1, -1), recipe, Feed.x, picture.shape).reshape(-1, 40)
    moves = [(0, down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)]
    shifted = [ndimage.shift(picture, move, order=0).ravel() for move in moves]
    counts = [(seen == image).all(1).sum() for image in shifted]
    assert sum(counts) == len(seen)
    expected = np.full(9, 0.6 / 9) + 0.4 * (np.arange(9) == 4)
    assert stats.chisquare(counts, expected * len(seen)).pvalue > 1e-3


def test_dynamic_binarisation_draws_each_pixel_with_its_grey_level():
    grey = np.array([[0, 0.1, 0.5, 0.9, 1]], dtype=np.float32)
    original = grey.copy()
    seen = served(grey, Recipe(binarise=True), Feed.x).reshape(-1, 5)
    assert set(np.unique(seen)) == {0, 1}
    assert seen.mean(0) == pytest.approx(grey[0], abs=0.025)
    assert (seen[:, 0].max(), seen[:, 4].min()) == (0, 1)
    assert (grey == original).all()


def test_pooled_noise_is_standard_normal_for_each_weight_and_new_at_each_step():
    def both(feed):
        return torch.cat([feed.draw(WEIGHTS, 8), feed.draw(LATENTS, 8)], dim=1)

    draws = served(np.zeros((500, 1)), Recipe(batch_size=1), both, blocks=40)
    assert min(stats.kstest(column, "norm").pvalue for column in draws.T) > 1e-4
    steps = np.hstack([draws[:-BLOCK], draws[1 : 1 - BLOCK], draws[BLOCK:]])
    assert np.abs(np.corrcoef(steps.T) - np.eye(48)).max() < 4.5 / np.sqrt(len(steps))


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("constant", [2, 2, 2]), ("linear", [2, 4 / 3, 2 / 3]), ("cosine", [2, 1.5, 0.5])],
)
def test_step_sizes(decay, expected):
    recipe = Recipe(steps=3, learning_rate=2, decay=decay)
    assert [recipe.step_size(step) for step in range(3)] == pytest.approx(expected)
