"""The released name of scripts/audit_certificates.py, which checks internals and is no study."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    script = Path(__file__).parents[1] / "scripts" / "audit_certificates.py"
    runpy.run_path(str(script), run_name="__main__")
