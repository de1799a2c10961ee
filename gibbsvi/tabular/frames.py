"""DataFrames and arrays as sheets."""

from typing import Any

import numpy as np

from gibbsvi.runs import InputError
from gibbsvi.tabular.sheet import Column, Sheet, check_size, default_name


def as_sheet(source: Any) -> Sheet:
    """The columns of a pandas DataFrame, or of anything that NumPy makes a matrix of."""
    import pandas as pd  # slow to import, and files do not need it

    if isinstance(source, pd.DataFrame):
        where, frame = "The DataFrame", source
        check_size(where, *frame.shape)
        names = [str(name).strip() or default_name(j) for j, name in enumerate(frame.columns)]
    else:
        where, frame = "The array", pd.DataFrame(_as_matrix(source))
        names = [default_name(j) for j in range(frame.shape[1])]
    columns = [_as_column(frame.iloc[:, j]) for j in range(frame.shape[1])]
    return Sheet(where, names, columns, lambda row: f"the row with index {frame.index[row]}")


def _as_matrix(source: Any) -> np.ndarray:
    try:
        matrix = np.asanyarray(source)  # keeps a mask, which pandas turns into missing values
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The table is not an array with rows of one length: {error}") from None
    if matrix.ndim != 2:
        raise InputError(
            "A table is a file, a DataFrame or an array of shape (rows, columns), "
            f"not {type(source).__name__} of shape {matrix.shape}."
        )
    check_size("The array", *matrix.shape)
    return matrix


def _as_column(series: Any) -> Column:
    """Numbers stay numbers. Anything else is read as the text in a file would be."""
    if series.dtype.kind in "iuf":
        return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))
    pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
    return ["" if missing else str(value).strip() for value, missing in pairs]
