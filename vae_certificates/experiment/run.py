"""Running a grid from start to report, and certifying one model of the user's own."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gibbsvi.runs import (
    Execution,
    InputError,
    OutOfTime,
    Store,
    check_keys,
    check_number,
    enough_memory,
    run_tasks,
    say,
    time_limit,
)
from vae_certificates.experiment.folder import create_run
from vae_certificates.experiment.grid import Config, Grid, read_grid
from vae_certificates.experiment.settings import KEYS

if TYPE_CHECKING:
    import torch
    from pandas import DataFrame
    from torch import nn

    from vae_certificates.experiment.candidate import Candidate
    from vae_certificates.reporting import Results

Location = str | os.PathLike[str]
GPU_STACK = 16
_SMALLER = "Use fewer or smaller images, a smaller network, or a machine with more memory."


def run(
    config: Config,
    out: Location,
    *,
    data_dir: Location | None = None,
    budget: float | None = None,
    stack: int | None = None,
    execution: Execution | None = None,
) -> DataFrame:
    """Train and certify every model of a preset, TOML file or dict, and write the report in `out`.

    Calling it again resumes or extends the run. It returns the table of bounds.csv, in which a
    model that failed has its `status` and `error` and no certificate. If `execution.stop_after`
    comes first, it reports what there is and raises `gibbsvi.runs.OutOfTime`.
    """
    with time_limit(execution), enough_memory(_SMALLER):
        return compute(read_grid(config, budget), out, data_dir, stack, execution).table


def compute(
    grid: Grid,
    out: Location,
    data_dir: Location | None,
    stack: int | None,
    execution: Execution | None,
) -> Results:
    """Bring the records and the report in `out` up to date with `grid`."""
    if stack is not None:
        stack = check_number("stack", stack, low=1, high=1024, integer=True)
    # These import PyTorch, which a mistake in the settings should not have to wait for.
    from vae_certificates.experiment.candidate import build_candidates
    from vae_certificates.experiment.plan import doubts_about, make_plan, note_tried
    from vae_certificates.reporting import read_results, write_report

    execution, device = _settle_device(execution or Execution())
    on_gpu = device.type == "cuda" or execution.device.startswith("cuda") or bool(execution.gpus)
    candidates = build_candidates(grid, data_dir, device)
    for doubt in doubts_about(candidates):
        warnings.warn(doubt, stacklevel=3)
    store = create_run(out, make_plan(grid.title, candidates))
    note_tried(store.folder, candidates)
    try:
        _work_through(candidates, store, stack or (GPU_STACK if on_gpu else 1), execution, device)
    except OutOfTime:
        write_report(read_results(store))
        say(f"The results so far are in {store.folder / 'report.html'}")
        raise
    results = read_results(store)  # by this run's plan, even if another run shares the folder
    write_report(results)
    if results.weakness:
        warnings.warn(results.weakness, stacklevel=3)
    return results


def _work_through(
    candidates: list[Candidate],
    store: Store,
    stack: int,
    execution: Execution,
    device: torch.device,
) -> None:
    """Train and certify the candidates, all those of one `order` before any of the next."""
    from vae_certificates.certification.precision import no_autocast
    from vae_certificates.experiment import tasks
    from vae_certificates.experiment.labels import label_models

    labels = label_models(store.plan["models"])
    orders = sorted({candidate.settings.order for candidate in candidates})
    for number, order in enumerate(orders, start=1):
        chosen = [candidate for candidate in candidates if candidate.settings.order == order]
        part = f", part {number} of {len(orders)}" if len(orders) > 1 else ""
        for stage, title in (("prior", "Priors"), ("posterior", "Posteriors")):
            if trainings := list(tasks.training_tasks(chosen, stage, store, stack, labels)):
                with no_autocast(device):
                    run_tasks(trainings, store, execution, title=title + part)
                tasks.remove_checkpoints(chosen, stage, store)
        certificates = tasks.certificate_tasks(chosen, store, labels)
        run_tasks(certificates, store, execution, title=f"Certificates{part}")


def _settle_device(execution: Execution) -> tuple[Execution, torch.device]:
    """Say where the work will run. Return what the workers are told, and this process's device."""
    from vae_certificates.devices import choose_device, describe_device, device_for_workers

    if execution.executor != "local":
        say(f"Device: {execution.device}, on each {execution.executor} worker.")
        return execution, choose_device("cpu")
    device = choose_device(execution.device)
    say(f"Device: {'cpu' if device.type == 'cpu' else describe_device(device)}.")
    return replace(execution, device=device_for_workers(execution.device, device)), device


def certify(
    encoder: nn.Module,
    decoder: nn.Module,
    images: Any,
    *,
    seen: Any,
    out: Location,
    data_dir: Location | None = None,
    execution: Execution | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Certify your own VAE, and return its certificate.json with the model's `folder` added.

    `seen` says which of `images` the modules have met: "none", their indices, or the images that
    they were trained on. The bound uses the others. Say with `spread` what the encoder's second
    output is: "log-variance", "log-sd", "sd" or "variance". `settings` are those of a TOML file,
    but nothing is trained unless you give `prior_steps` or `posterior_steps`, and without a
    posterior `sigma` is 0: the certificate is then for the modules exactly as they are.
    """
    given = check_keys("certify", settings, set(KEYS) - {"dataset", "model", "seen"})
    lists = [name for name, value in given.items() if isinstance(value, list) and name != "bound"]
    if lists or isinstance(images, list):
        raise InputError(
            f"certify takes one model and one array or path of images, but "
            f"{(lists or ['images'])[0]} is a list. Use `run` for a grid."
        )
    defaults = {"prior_steps": 0, "posterior_steps": 0}
    if not given.get("posterior_steps"):
        defaults["sigma"] = 0
    config = defaults | given | {"dataset": images, "model": (encoder, decoder), "seen": seen}
    with time_limit(execution), enough_memory(_SMALLER):
        results = compute(read_grid(config), out, data_dir, None, execution)
    (model,) = results.models
    if model.certificate is None:
        raise RuntimeError(f"There is no certificate. {model.error}")
    folder = results.store.folder / model.entry["folder"]
    return {"spread": "log-sd", **model.certificate, "folder": folder}
