"""`python -m vae_certificates` is the `vae-certificates` command."""

import sys

from vae_certificates.cli import main

if __name__ == "__main__":
    sys.exit(main())
