"""What a run is to compute, as data: the specs of each model's tasks, and the account of delta.

A spec holds all that decides its task and nothing else. So models that share a prior share its
record, and changed settings, images or code can never pick up an old result.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gibbsvi.runs import atomic_write, digest
from vae_certificates.certification.certificate import format_of
from vae_certificates.certification.tried import candidates
from vae_certificates.experiment.candidate import Cell
from vae_certificates.experiment.folder import PLAN_FORMAT, TRIED

Spec = dict[str, Any]


def training_spec(cell: Cell, stage: str) -> Spec | None:
    """The spec of the cell's "prior" or "posterior" training, or None if it has none."""
    recipe = cell.recipe(stage)
    if recipe is None:
        return None
    settings = cell.settings
    prior = "beta-vae" if settings.is_baseline else settings.prior
    start = {**cell.network_identity, "prior": prior, "seed": settings.seed}
    if settings.starts_clamped:
        start["weights"] = settings.start
    spec = {"stage": stage, "data": cell.images.identity(), "recipe": recipe.identity()}
    if (indices := cell.training_indices(stage)) is not None:
        spec["images"] = digest(indices)
    if stage == "prior":
        return spec | {"start": start}
    return spec | {"start": training_spec(cell, "prior") or start}


def certificate_spec(cell: Cell) -> Spec:
    trainings = [training_spec(cell, stage) for stage in ("prior", "posterior")]
    version = format_of(cell.identity["settings"])
    return {"stage": "certificate", "format": version, **cell.identity, "after": digest(trainings)}


def model_folder(cell: Cell) -> str:
    """Where the certificate goes. The name depends on the cell alone, not on the grid around it."""
    settings = cell.identity["settings"]
    beta = f"-beta{settings['beta']:g}" if "beta" in settings else ""
    name = f"{settings.get('objective', 'prior')}{beta}-{digest(certificate_spec(cell))[:10]}"
    return f"models/{name}"


def make_plan(title: str, cells: list[Cell]) -> dict[str, Any]:
    """All that `status` and `report` need, so that they load neither images nor code."""
    models = [
        {
            "folder": model_folder(cell),
            "dataset": cell.images.name,
            "own_model": cell.settings.model,
            "prior": training_spec(cell, "prior"),
            "posterior": training_spec(cell, "posterior"),
            "certificate": certificate_spec(cell),
            "candidates": candidates(cell.identity),
        }
        for cell in cells
    ]
    notices = dict.fromkeys(notice for cell in cells for notice in notices_of(cell))
    told = [*notices, *doubts_about(cells)]
    return {"format": PLAN_FORMAT, "title": title, "models": models, "notices": told}


def doubts_about(cells: list[Cell]) -> list[str]:
    """What the user must be warned of before the work starts."""
    own = (doubt for cell in cells if cell.own for doubt in cell.own.doubts)
    data = (doubt for cell in cells for doubt in cell.images.doubts[cell.settings.copies])
    return list(dict.fromkeys([*own, *data]))


def notices_of(cell: Cell) -> list[str]:
    """What a reader of this cell's certificate must be told."""
    notices, name = list(cell.images.notices), cell.images.name
    if cell.split.copies:
        notices.append(
            f"{name}: {cell.split.copies:,} images are copies of the prior's images or of each "
            "other, and are left out of the bound. It is about images new to the prior, each "
            "distinct image counted once."
        )
    if cell.settings.copies == "keep":
        notices.append(
            f"{name}: repeated images all count in the bound. The certificate rests on your "
            "statement that they are independent draws, and not copies of one another."
        )
    if cell.own:
        notices.append(
            f"The certificate rests on your statement that the model saw {len(cell.own.seen):,} of "
            f"the images of {name}, and no altered version of the others. The bound leaves out "
            "those that it saw."
        )
    return notices


def note_tried(folder: Path, cells: list[Cell]) -> None:
    """Enter each model and bound in the folder's account of delta, before any result is seen.

    One small file each, never removed: later runs, even simultaneous ones, can only add to it.
    """
    for cell in cells:
        entry = json.dumps({"format": PLAN_FORMAT, "folder": model_folder(cell)}) + "\n"
        for name in candidates(cell.identity):
            if not (path := folder / TRIED / f"{name}.json").exists():
                atomic_write(path, entry.encode(), sync=False)
