"""Tables of real data, as people save them: CSV files, DataFrames and arrays."""

from gibbsvi.tabular.table import Table, read_table

__all__ = ["Table", "read_table"]
