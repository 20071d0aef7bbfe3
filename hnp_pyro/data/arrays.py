"""Users' arrays, checked and converted."""

from datetime import datetime
from typing import Any

import numpy as np
import torch

from hnp_pyro.errors import InputError

MAX_WIDTH = 65_536
MAX_MAGNITUDE = 1e18  # squares must fit in float32


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if np.ma.is_masked(values):
        is_numeric = values.dtype.kind in "fiub"
        return np.where(values.mask, np.array(np.nan if is_numeric else None), _unmasked(values, is_numeric))
    return values.toarray() if hasattr(values, "toarray") else np.asarray(values)  # as OneHotEncoder's sparse output


def _unmasked(values: np.ma.MaskedArray, is_numeric: bool) -> np.ndarray:
    if values.dtype.kind in "mM":
        return values.data.astype(f"{values.dtype.kind}8[us]").astype(object)  # finer units would become integers
    return values.data if is_numeric else values.data.astype(object)


def as_matrix(values: Any, what: str, may_have_nan: bool = False) -> np.ndarray:
    """[rows, columns] of finite floats. A vector is one column."""
    try:
        matrix = to_numpy(values)
        if matrix.dtype.kind in "cmM":
            raise TypeError(f"it holds {matrix.dtype}")
        matrix = matrix if matrix.dtype in (np.float32, np.float64, np.float16) else matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be a table of real numbers: {error}.") from error
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise InputError(f"{what} must have a row for each example and at least one column, not shape {matrix.shape}.")
    if matrix.shape[1] > MAX_WIDTH:
        raise InputError(f"{what} has {matrix.shape[1]:,} columns; the limit is {MAX_WIDTH:,}.")
    if matrix.size and not -MAX_MAGNITUDE < float(matrix.min()) <= float(matrix.max()) < MAX_MAGNITUDE:
        is_bad = ~(np.abs(matrix, dtype=np.float64) < MAX_MAGNITUDE) & ~(may_have_nan & np.isnan(matrix))
        unusable = "infinite" if may_have_nan else "NaN, masked and infinite"
        for row, column in np.argwhere(is_bad)[:1]:
            raise InputError(
                f"{what} holds {matrix[row, column]} at row {row}, column {column}: drop or fill {unusable} values, "
                f"and rescale those beyond {MAX_MAGNITUDE:g}."
            )
    return matrix


def as_vector(values: Any, rows: int, what: str) -> np.ndarray:
    """One label or name a row, with none missing."""
    vector = to_numpy(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.shape != (rows,):
        raise InputError(f"{what} must have one entry for each of the {rows} rows, not shape {vector.shape}.")
    if vector.dtype.kind in "fOM":
        from pandas import isna

        if (missing := isna(vector)).any():
            raise InputError(f"{what} is missing at row {missing.argmax()}: fill it in or drop the row.")
    return vector


def as_names(values: Any, rows: int, what: str) -> np.ndarray:
    """Names as text, so that 1, 1.0 and "1" are one task. A single name stands for every row."""
    vector = to_numpy(values)
    vector = as_vector(np.full(rows, vector) if vector.ndim == 0 else vector, rows, what)
    if vector.dtype.kind in "fOM":
        from pandas import factorize

        codes, found = factorize(vector)
        return np.array([_as_text(name) for name in found], str)[codes]
    return vector.astype(str, copy=False)


def _as_text(name: Any) -> str:
    if isinstance(name, datetime | np.datetime64):
        from pandas import Timestamp

        return str(Timestamp(name))  # the same in any unit
    return str(int(name) if isinstance(name, float | np.floating) and float(name).is_integer() else name)


def is_fraction(value: Any) -> bool:
    return isinstance(value, float | np.floating) and not float(value).is_integer()


def check_several_classes(classes: np.ndarray) -> None:
    if len(classes) == 1:
        raise InputError(f"Every row has the label {str(classes[0])!r}: classification needs two classes or more.")
