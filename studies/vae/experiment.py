"""Running one size of the experiment: first its cost, then its models and its page."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

import vae_certificates
from gibbsvi.runs import InputError, OutOfTime, check_writable, claim_files, say
from vae import page
from vae.readings import Config
from vae.sizes import SIZES
from vae.tables import done_rows, merged, read_bounds
from vae_certificates import data

STAND_IN = (
    "omniglot-rebuilt is a stand-in for the paper's Omniglot file, made from the original drawings."
)


@dataclass
class Job:
    """The experiment on one data set. `options` are those of `vae_certificates.run`."""

    config: Config
    folder: Path  # of its run
    results: Path | None  # of the table that gathers rows
    options: dict[str, Any]
    known: list[pd.DataFrame] = field(default_factory=list)  # tables whose rows count as done

    def __post_init__(self) -> None:
        if self.results and (self.results / "bounds.csv").exists():
            self.known.append(read_bounds(self.results))
        elif self.results:
            check_writable(self.results, page.RESULTS)

    def _only(self, betas: Sequence[float] | None) -> Any:
        done = {folder for table in self.known for folder in done_rows(table)["folder"]}
        return lambda m: m["folder"] not in done and (betas is None or m.get("beta") in betas)

    def estimate(self, betas: Sequence[float] | None) -> Any:
        only = self._only(betas)
        return vae_certificates.estimate(self.config, self.folder, only=only, **self.options)

    def run(self, betas: Sequence[float] | None) -> None:
        with warnings.catch_warnings():  # vacuous certificates are among the findings
            warnings.filterwarnings("ignore", ".*above the loss of the constant decoder")
            vae_certificates.run(self.config, self.folder, only=self._only(betas), **self.options)

    def plan(self) -> set[str]:
        """Enter every model in the run's table, train none, and return their folders."""
        self.run(betas=())
        planned = set(read_bounds(self.folder)["folder"])
        if self.known and (others := set(self.known[0]["folder"]) - planned):
            raise InputError(
                f"The table in {self.results} has {len(others)} models of other settings, images "
                "or code, which would be lost. Move it away, or choose other --results."
            )
        return planned

    def table(self) -> pd.DataFrame:
        return merged(read_bounds(self.folder), self.known)


@dataclass
class Experiment:
    size: str
    reading: str
    budget: float | None
    out: Path | None
    results: Path | None
    options: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """Of its folders, so that no reading or length hides another."""
        budget = "" if self.budget is None else f"-{self.budget:g}"
        return self.size + "-authors" * (self.reading == "authors") + budget

    @property
    def folder(self) -> Path:
        return (self.out or Path("out", "vae_paper", self.name)).expanduser()

    def jobs(self, datasets: Sequence[str]) -> list[Job]:
        size, jobs = SIZES[self.size], []
        if len({Path(name).stem for name in datasets}) < len(datasets):
            raise InputError("Each data set needs a name of its own, for its folder.")
        for dataset in self._available(datasets):
            config = size.models(self.reading, dataset, self.budget or size.budgets[self.reading])
            stem, below = Path(dataset).stem, "" if self.name == "figure1" else self.name
            results = self.results and self.results.expanduser() / stem / below
            jobs.append(Job(config, self.folder / "runs" / stem, results, self.options))
        return jobs

    def _available(self, datasets: Sequence[str]) -> list[str]:
        self.notes += [STAND_IN] * ("omniglot-rebuilt" in datasets)
        try:
            if "omniglot" in datasets:
                data.fetch("omniglot", self.options["data_dir"])
        except InputError as error:
            advice = f"{STAND_IN} To use it, give --dataset omniglot-rebuilt."
            if len(datasets) == 1:
                raise InputError(f"{error}\n{advice}") from error
            self.notes.append(f"Omniglot is left out, since its file could not be had. {advice}")
            say(f"{error}\n{self.notes[-1]}\n")
            return [name for name in datasets if name != "omniglot"]
        return list(datasets)

    def announce(self, jobs: list[Job], betas: Sequence[float] | None) -> list[Any]:
        """Say what each job will cost."""
        costs = []
        for job in jobs:
            if unknown := set(betas or ()) - set(_betas(job.config)):
                listed = ", ".join(f"{beta:g}" for beta in _betas(job.config))
                raise InputError(f"{self.size} has no β = {min(unknown):g}. It has {listed}.")
            costs.append(job.estimate(betas))
            print(f"{job.folder.name}: {costs[-1]}", flush=True)
            if count := sum(done_rows(table)["folder"].nunique() for table in job.known):
                print(f"  The {count} in {job.results} count as done.")
                print("  --out without --results trains them all.")
        return costs

    def carry_out(self, jobs: list[Job], betas: Sequence[float] | None) -> int:
        """Train and certify, and return the exit status."""
        check_writable(self.folder, (*page.RESULTS, page.PAGE))
        costs = self.announce(jobs, betas)
        self._plan(jobs)
        busy = [(job, cost) for job, cost in zip(jobs, costs, strict=True) if cost.models]
        turns = [(job, some) for job, cost in busy for some in self._turns(job, cost, betas)]
        try:
            for number, (job, some) in enumerate(turns):
                if number:
                    self._publish(jobs)
                say(f"\n{job.folder.name}" + "".join(f", β = {beta:g}" for beta in some or ()))
                job.run(some)
        except OutOfTime:
            self._finish(jobs)
            raise
        return self._finish(jobs)

    def _turns(self, job: Job, cost: Any, betas: Sequence[float] | None) -> list[Any]:
        """Figure 1 goes a prior at a time, each beside its baseline, or as many as fit."""
        if self.size != "figure1":
            return [betas]
        each, chosen = max(1, cost.at_once // 2), betas or _betas(job.config)
        return [chosen[first : first + each] for first in range(0, len(chosen), each)]

    def merge(self, jobs: list[Job], paths: Sequence[Path]) -> int:
        """Take the rows of other runs into the tables, and train nothing."""
        tables = {path: read_bounds(path) for path in paths}
        planned = self._plan(jobs)
        for path, table in tables.items():
            if not (count := len(set(done_rows(table)["folder"]) & planned)):
                raise InputError(
                    f"{path} has no finished model of this size, reading, budget and data set."
                )
            print(f"{path} has {count} of the models.")
        for job in jobs:
            job.known += tables.values()
        return self._finish(jobs)

    def _plan(self, jobs: list[Job]) -> set[str]:
        claim_files(self.folder, (*page.RESULTS, page.PAGE))
        return {folder for job in jobs for folder in job.plan()}

    def _publish(self, jobs: list[Job]) -> tuple[pd.DataFrame, pd.DataFrame]:
        tables = []
        for job in jobs:
            table = job.table()
            if job.results:
                page.write_results(table, job.results, self.size, self.reading)
            here = [f"runs/{job.folder.name}/{name}" for name in table["folder"]]
            is_here = [(self.folder / name).exists() for name in here]
            tables.append(table.assign(folder=table["folder"].mask(is_here, here)))
        whole = pd.concat(tables, ignore_index=True)
        return whole, page.write_page(whole, self.folder, self.size, self.reading, self.notes)

    def _finish(self, jobs: list[Job]) -> int:
        table, findings = self._publish(jobs)
        print(f"\n{page.in_words(table, findings, self.reading)}")
        for job in jobs:
            if job.results:
                print(f"\nTables and figures: {job.results}")
        print(f"\nReport: {(self.folder / page.PAGE).absolute()}")
        return int((table["status"] == "failed").any())


def _betas(config: Config) -> list[float]:
    given = (part.get("beta", []) for part in config["grid"])
    return sorted({beta for each in given for beta in (each if isinstance(each, list) else [each])})
