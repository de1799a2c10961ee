"""The names under which our own code enters the fingerprint of a user's.

A user's loss may refer to a `Problem` or call `parse_schedule`, and those count by name. Stored
results are found by that fingerprint, so what has moved or been renamed keeps its released name.
"""

_MODULES = {
    "gibbsvi.core.problem": "gibbsvi.problem",
    "gibbsvi.core.schedules": "gibbsvi.schedules",
    "gibbsvi.fitting.fit": "gibbsvi.fitting",
    "gibbsvi.fitting.table": "gibbsvi.table_fit",
    "gibbsvi.inference.pymc.models": "gibbsvi.inference.pymc_models",
    "vae_certificates.certification.verification": "vae_certificates.verification",
    "vae_certificates.api": "vae_certificates.experiment",
    "vae_certificates.experiment.folder": "vae_certificates.folder",
}


def released(module: str | None) -> str | None:
    """The name that a module had in the first release. Most have it still."""
    return _MODULES.get(module or "", module)
