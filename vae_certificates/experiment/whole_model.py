"""From the arguments of `certify_model` to the settings of an ordinary run."""

from pathlib import Path
from typing import Any

from vae_certificates.certification.own.establishing import establish
from vae_certificates.certification.own.sources import (
    is_stored,
    opened,
    read_passed,
    read_seen_images,
)
from vae_certificates.data import load_dataset
from vae_certificates.data.images import Location, resolve
from vae_certificates.experiment.settings import Settings
from vae_certificates.likelihoods import likelihood_for


def settings_for(s: Settings, images: Any, data_dir: Location | None) -> dict[str, Any]:
    """The images spooled, the module as a pair, and the settings that were established."""
    pixels: Any
    images = opened(images, s.pixel_range)
    if is_stored(images):  # nobody has said in which shape, so the usual ones are tried
        dataset = load_dataset(resolve(images, Path.cwd()), data_dir, size=s.size)
        source, pixels, ordered = images, dataset.train, True
        shapes = (
            [(1, *dataset.shape), dataset.shape] if len(dataset.shape) == 2 else [dataset.shape]
        )
    else:
        passed = read_passed(images, s.pixel_range)
        source = pixels = passed.pixels
        shapes, ordered = [passed.shape], passed.ordered
    test = s.test_images
    if test is not None and not is_stored(test):
        test = read_passed(test, s.pixel_range, "`test_images`").pixels
    seen = read_seen_images(s.seen, images, s.pixel_range, ordered)
    planes = likelihood_for(vars(s)).outputs_per_pixel
    found = establish(s.model, pixels, shapes, s.spread, s.outputs, s.pixel_range, planes)
    reading = {"model": found.pair, "spread": found.spread, "outputs": found.outputs}
    return {"dataset": source, "test_images": test, "seen": seen, **reading}
