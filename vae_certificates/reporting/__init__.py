"""Tables, figures and the page of a run, rebuilt from its stored records alone.

The names in `__all__`, `report` apart, take any choice of the rows of bounds.csv. The others were
exported by the first release.
"""

from vae_certificates.reporting.figures import certificate_figure
from vae_certificates.reporting.page import report, write_report  # noqa: F401
from vae_certificates.reporting.results import Results, read_results  # noqa: F401
from vae_certificates.reporting.tables import bound_table, print_results, write_tables  # noqa: F401

__all__ = ["bound_table", "certificate_figure", "report", "write_tables"]
