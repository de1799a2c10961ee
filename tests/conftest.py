"""Fixtures and rules for the whole suite."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Property tests are seeded, keep no files, and do not depend on how busy the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and its children would inherit that. With a
# handler here they start with the default, so the tests' Ctrl-C reaches them however we were run.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# These need hardware or a server that `make gpu` and `make test-slurm` are there for.
MAY_SKIP = ("gpu", "slurm")


@pytest.fixture(scope="session")
def data_dir() -> Path:
    """The folder of real data sets named by GIBBSVI_DATA_DIR. Without it the test is skipped."""
    folder = os.environ.get("GIBBSVI_DATA_DIR")
    if not folder:
        pytest.skip("needs real data: set GIBBSVI_DATA_DIR to the folder that holds it")
    if not Path(folder).is_dir():
        pytest.fail(f"GIBBSVI_DATA_DIR names {folder}, which is not a folder")
    return Path(folder).resolve()


def pytest_make_parametrize_id(val, argname):
    """Keep bytes out of tests' names. Archives hold the time, and workers must agree on names."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU: run `make gpu` on a machine that has one")
    if item.get_closest_marker("slurm") and not os.environ.get("GIBBSVI_TEST_SLURM"):
        pytest.skip("needs the one-node Slurm that `make test-slurm` starts")


def _fail_if_skipped(report, markers):
    """With GIBBSVI_NO_SKIPS set, as in CI, a skip is a failure: it would hide an untested part."""
    unexpected = report.skipped and not hasattr(report, "wasxfail") and not markers
    if unexpected and os.environ.get("GIBBSVI_NO_SKIPS"):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome = "failed"
        report.longrepr = f"GIBBSVI_NO_SKIPS is set, and this did not run. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), [name for name in MAY_SKIP if item.get_closest_marker(name)])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield), [])
