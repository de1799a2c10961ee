"""Messages for the person at the terminal. They go to standard error; results go to output."""

import contextlib
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """`text` with control characters spelt out, so that a name cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", str(text))


def say(message: object) -> None:
    """Print one message. A closed terminal or a log on a full disk does not stop the run."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """A length of time to the precision that a reader wants: '42 s', '3 min 05 s', '2 h 10 min'."""
    whole = round(seconds)
    if whole < 60:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60:02d} s"
    return f"{whole // 3600} h {whole % 3600 // 60:02d} min"
