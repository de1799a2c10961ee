"""Tables, figures and the page of a run, rebuilt from its stored records alone."""

from vae_certificates.reporting.page import report, write_report
from vae_certificates.reporting.results import Results
from vae_certificates.reporting.tables import print_results

__all__ = ["Results", "print_results", "report", "write_report"]
