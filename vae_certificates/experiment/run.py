"""A run: the grid becomes a plan, and then the plan's tasks are done, stage after stage."""

import warnings
from dataclasses import replace

import torch

from gibbsvi.runs import Execution, run_tasks, say
from vae_certificates.certification.precision import no_autocast
from vae_certificates.data.loading import Location
from vae_certificates.devices import choose_device, describe_device, device_for_workers
from vae_certificates.experiment import tasks
from vae_certificates.experiment.candidate import build_candidates
from vae_certificates.experiment.folder import create_run
from vae_certificates.experiment.grid import Grid
from vae_certificates.experiment.labels import label_models
from vae_certificates.experiment.plan import doubts_about, make_plan
from vae_certificates.experiment.tried import note_tried

GPU_STACK = 32


class Run:
    """Making one checks the grid's candidates, warns of doubts, and stores the plan in `out`."""

    def __init__(
        self, grid: Grid, out: Location, data_dir: Location | None, execution: Execution
    ) -> None:
        self.execution, self.device = _settle_device(execution)
        self.candidates = build_candidates(grid, data_dir, self.device)
        for doubt in doubts_about(self.candidates):
            warnings.warn(doubt, stacklevel=4)
        self.store = create_run(out, make_plan(grid.title, self.candidates))
        note_tried(self.store)

    def carry_out(self, stack: int | None) -> None:
        """Train and certify the candidates, all those of one `order` before any of the next."""
        store, execution = self.store, self.execution
        on_gpu = self.device.type == "cuda" or execution.device.startswith("cuda") or execution.gpus
        stack = stack or (GPU_STACK if on_gpu else 1)
        labels = label_models(store.plan["models"])
        orders = sorted({each.settings.order for each in self.candidates})
        for number, order in enumerate(orders, start=1):
            chosen = [each for each in self.candidates if each.settings.order == order]
            part = f", part {number} of {len(orders)}" if len(orders) > 1 else ""
            for stage, title in (("prior", "Priors"), ("posterior", "Posteriors")):
                if trainings := list(tasks.training_tasks(chosen, stage, store, stack, labels)):
                    with no_autocast(self.device):
                        run_tasks(trainings, store, execution, title=title + part)
                    for engine in tasks.close_trainings(trainings, store):
                        say(f"  Trained by the {engine}.")
            certificates = [tasks.certificate_task(each, store, labels) for each in chosen]
            run_tasks(certificates, store, execution, title=f"Certificates{part}")


def _settle_device(execution: Execution) -> tuple[Execution, torch.device]:
    """Say where the work will run. Return what the workers are told, and this process's device."""
    if execution.executor != "local":
        say(f"Device: {execution.device}, on each {execution.executor} worker.")
        return execution, choose_device("cpu")
    device = choose_device(execution.device)
    say(f"Device: {'cpu' if device.type == 'cpu' else describe_device(device)}.")
    return replace(execution, device=device_for_workers(execution.device, device)), device
