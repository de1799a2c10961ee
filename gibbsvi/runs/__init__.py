"""Tasks, their keys and seeds, the result store and the executors that both packages share."""

from gibbsvi.runs.checks import InputError, check_choice, check_flag, check_keys, check_number
from gibbsvi.runs.files import atomic_write, file_checksum
from gibbsvi.runs.keys import derive_seed, digest

__all__ = [
    "InputError",
    "atomic_write",
    "check_choice",
    "check_flag",
    "check_keys",
    "check_number",
    "derive_seed",
    "digest",
    "file_checksum",
]
