"""Real processes for the tests of long runs: commands, and a Dask cluster on loopback."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gibbsvi.runs import Store

PATIENCE = 240  # seconds; only a hung test gets near it


def _wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


class Command:
    """A Python process in a group of its own, as a shell would start it, with its output kept."""

    def __init__(self, arguments, log, **options):
        self.log = log
        with open(log, "wb") as stream:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=stream,
                stderr=stream,
                env={**os.environ, "OMP_NUM_THREADS": "1"},
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        """Wait for `condition`, but not for a command that has ended."""

        def holds():
            ended, found = self.process.poll() is not None, condition()
            assert found or not ended, f"the command ended first:\n{self.output}"
            return found

        return _wait_for(holds)

    def finish(self, expected=0):
        assert self.process.wait(PATIENCE) == expected, self.output
        return self.output

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@contextlib.contextmanager
def _launcher(folder):
    commands = []

    def launch(*arguments, **options):
        commands.append(Command(arguments, folder / f"{len(commands)}.log", **options))
        return commands[-1]

    try:
        yield launch
    finally:
        for command in commands:
            if command.process.poll() is None:
                command.signal_group(signal.SIGKILL)
            command.process.wait()


class Toy:
    """Runs toy_command.py on one folder, and reads what it left there."""

    def __init__(self, launch, out):
        self.launch, self.out = launch, out

    def start(self, *arguments, **options):
        script = Path(__file__).with_name("toy_command.py")
        return self.launch(script, self.out, *arguments, **options)

    def hold(self):
        Path(f"{self.out}.gate").touch()

    def release(self):
        Path(f"{self.out}.gate").unlink()

    def held(self):
        """The processes whose tasks have reached the gate."""
        waiting = [
            path.with_name("starts").read_text().split()[-2]
            for path in self.out.glob("tasks/*/checkpoint.json")
            if json.loads(path.read_text())[0] == 2 and self._seed_of(path.parent) > 0
        ]
        return [int(pid) for pid in waiting]

    def _seed_of(self, folder):
        store = Store.open(self.out, "toy")
        seeds = range(store.plan["tasks"])
        return next(s for s in seeds if store.task_folder({"seed": s, "steps": 4}) == folder)

    def first_steps(self):
        """The step from which each attempt at a task began."""
        lines = [path.read_text().splitlines() for path in self.out.glob("tasks/*/starts")]
        return sorted(int(line.split()[1]) for starts in lines for line in starts)

    def records(self):
        return {record.spec["seed"]: record for record in Store.open(self.out, "toy").records()}

    def positions(self):
        return {s: r.values["position"] for s, r in self.records().items() if r.status == "done"}

    @staticmethod
    def expected(seeds, steps=4):
        """The walks' ends, computed here without any of the machinery."""
        ends = {}
        for seed in seeds:
            generator, ends[seed] = random.Random(seed), 0.0
            for _ in range(steps):
                ends[seed] = ends[seed] + generator.random() - 0.5
        return ends


@pytest.fixture
def wait_for():
    return _wait_for


@pytest.fixture
def launch(tmp_path_factory):
    with _launcher(tmp_path_factory.mktemp("logs")) as start:
        yield start


@pytest.fixture
def toy(launch, tmp_path):
    return Toy(launch, tmp_path / "out")


@pytest.fixture
def store(tmp_path):
    return Store.create(tmp_path / "out", "test", {"seed": 0}, {})


class Cluster:
    """A Dask scheduler and two worker processes, each restarted by its nanny when it dies."""

    def __init__(self, launch, folder):
        file = folder / "scheduler.json"
        common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        self.scheduler = launch(
            "-m", "distributed.cli.dask_scheduler", "--port", 0, "--scheduler-file", file, *common
        )
        self.scheduler.until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        sizes = ("--nworkers", 2, "--nthreads", 1, "--memory-limit", 0, "--local-directory", folder)
        workers = launch("-m", "distributed.cli.dask_worker", self.address, *sizes, *common)
        workers.until(lambda: workers.output.count("Registered to") == 2)
        self.options = ("--executor", "dask", "--scheduler", self.address)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    with _launcher(folder) as start:
        yield Cluster(start, folder)


@pytest.fixture
def own_cluster(launch, tmp_path):
    """A cluster that the test may destroy."""
    return Cluster(launch, tmp_path)
