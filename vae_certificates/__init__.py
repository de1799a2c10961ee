"""PAC-Bayes certificates on the reconstruction loss of variational autoencoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vae_certificates.experiment import certify, run
    from vae_certificates.folder import status
    from vae_certificates.reporting import report
    from vae_certificates.verification import Verification, verify

__all__ = ["Verification", "certify", "report", "run", "status", "verify"]

# Imported on first use, so that the command's --help need not wait for PyTorch.
_HOMES = {
    "Verification": "verification",
    "certify": "experiment",
    "report": "reporting",
    "run": "experiment",
    "status": "folder",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
