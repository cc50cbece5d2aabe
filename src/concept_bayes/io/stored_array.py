"""The common result of the array readers, and the checks that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from concept_bayes.domains.values import MAX_NODES
from concept_bayes.io.missing_codes import find_undeclared_code, format_code, match_codes

type ArrayValues = np.ndarray | xr.DataArray


@dataclass(frozen=True)
class ArrayFile:
    """The decoded content of a file.

    Attributes
    ----------
    values : numpy.ndarray or xarray.DataArray
        A DataArray, with its coordinates, for NetCDF.
    is_picture : bool
        Whether the values are brightness.
    map_coordinates : tuple of numpy.ndarray, optional
        The coordinates of the rows and of the columns of a GeoTIFF.
    """

    values: ArrayValues
    is_picture: bool = False
    map_coordinates: tuple[np.ndarray, np.ndarray] | None = None


class UnsupportedArrayError(ValueError):
    """The file is well formed, but its content cannot be used."""


@dataclass(frozen=True)
class StoredArray:
    """Values as a file stores them, with the metadata that decodes them.

    Attributes
    ----------
    values : numpy.ndarray
        In the dtype of the file.
    is_missing : numpy.ndarray or bool
        Where the file's own metadata mark a value as missing. Broadcasts against `values`.
    scale, offset : numpy.ndarray or float
        A decoded value is ``stored * scale + offset``.
    may_have_codes : bool
        False for pictures, in which every stored value is a brightness.
    extra_codes : sequence of float
        Possible missing-value codes that are specific to the format.
    """

    values: np.ndarray
    is_missing: np.ndarray | bool = False
    scale: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    may_have_codes: bool = True
    extra_codes: Sequence[float] = ()

    def decode(self, missing: Sequence[float] | None) -> np.ndarray:
        """Return float64 values with NaN where missing. `missing` lists further codes, as stored."""
        is_missing = self.is_missing | match_codes(self.values, missing or ())
        if self.may_have_codes and (missing is None or len(missing)):
            code = find_undeclared_code(self.values[~is_missing], self.extra_codes)
            if code is not None:
                codes = ", ".join(map(format_code, [*(missing or ()), code]))
                raise UnsupportedArrayError(
                    f"the value {format_code(code)} is far outside the other values, and looks like a "
                    f"missing-value code. Set missing = [{codes}], or missing = [] if it is a real value."
                )
        return np.asarray(np.where(is_missing, np.nan, self.values.astype(float)) * self.scale + self.offset)


def check_shape(shape: Sequence[int], limit: int = MAX_NODES) -> None:
    """Reject an array of more than `limit` values, before it is allocated."""
    if math.prod(shape) > limit:
        raise UnsupportedArrayError(
            f"its shape {tuple(shape)} is above the limit of {limit:,} values. Crop or downsample it."
        )


def check_dtype(dtype: np.dtype) -> None:
    """Reject values that are not real numbers."""
    if dtype.kind not in "biuf":
        raise UnsupportedArrayError(f"it holds {dtype} values. Save real numbers.")
