"""The study files that ship with the package."""

from pathlib import Path

FOLDER = Path(__file__).parent.parent / "presets"


def presets() -> dict[str, str]:
    """Each preset's description, which is the first line of its file."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(FOLDER.glob("*.toml"))
    }
