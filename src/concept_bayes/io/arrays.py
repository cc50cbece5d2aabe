"""Arrays and masks from .npy, NetCDF, PNG and TIFF files."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from concept_bayes.io.stored_array import (
    ArrayFile,
    ArrayValues,
    StoredArray,
    UnsupportedArrayError,
    check_dtype,
    check_shape,
)

_IMAGE_SUFFIXES = {".png", ".tif", ".tiff"}
_NETCDF_SUFFIXES = {".nc", ".nc4", ".cdf", ".netcdf"}
_UNSUPPORTED_SUFFIXES = {".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".npz", ".mat", ".vrt"}


def is_array_file(path: Path) -> bool:
    """Return whether the suffix is that of an array or an image, even one that `read_array_file` rejects."""
    return path.suffix.lower() in {".npy", *_IMAGE_SUFFIXES, *_NETCDF_SUFFIXES, *_UNSUPPORTED_SUFFIXES}


def read_array_file(
    path: str | PathLike[str],
    variable: str | None = None,
    *,
    missing: Sequence[float] | None = None,
    rescale: bool | None = None,
) -> ArrayFile:
    """Read floats from a file of at most 2²⁴ values or pixels, with NaN where they are missing.

    An image has shape (row, column), with a last axis of channels only if these differ.

    Parameters
    ----------
    path : str or path
        A .npy, .nc, .png or .tif file. No other file is read.
    variable : str, optional
        The variable in a NetCDF file that has several.
    missing : sequence of float, optional
        Stored values that mean missing, besides those that the file declares. An undeclared code such as
        -999 is rejected, unless `missing` is empty.
    rescale : bool, optional
        Whether an image is scaled so that white is 1. By default pictures are, and measurements are not.

    Examples
    --------
    >>> import tempfile, tifffile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(Path(directory, "a.tif"), np.array([[0, 51, 255]], dtype="uint8"))
    ...     read_array_file(Path(directory, "a.tif")).values
    array([[0. , 0.2, 1. ]])
    """
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if suffix not in {".npy", *_IMAGE_SUFFIXES, *_NETCDF_SUFFIXES}:
            raise UnsupportedArrayError("an array must be a .npy, .nc, .png, .tif or .tiff file.")
        if variable is not None and suffix not in _NETCDF_SUFFIXES:
            raise UnsupportedArrayError("only NetCDF files have variables. Remove variable.")
        if suffix in _IMAGE_SUFFIXES:
            from concept_bayes.io.images import read_png, read_tiff  # defers the import of the decoders

            return (read_png if suffix == ".png" else read_tiff)(path, missing, rescale)
        if rescale is not None:
            raise UnsupportedArrayError("only images are rescaled. Remove rescale.")
        if suffix == ".npy":
            return ArrayFile(_read_npy(path, missing))
        from concept_bayes.io.netcdf import read_netcdf  # defers the import of HDF5

        return ArrayFile(read_netcdf(path, variable, missing))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ValueError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except UnsupportedArrayError as error:
        raise ValueError(f"{path.name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # the decoders share no exception type for a damaged file
        raise ValueError(
            f"{path.name} is damaged, or is not a {suffix} file ({error}). Save it again."
        ) from error


def read_mask_file(
    path: str | PathLike[str],
    variable: str | None = None,
    *,
    missing: Sequence[float] | None = None,
    rescale: bool | None = None,
) -> ArrayFile:
    """Read booleans: True where a value is not zero, or a picture is over half its maximum brightness.

    Missing values are False. The arguments are those of `read_array_file`.
    """
    file = read_array_file(path, variable, missing=missing, rescale=rescale)
    mask: ArrayValues
    if file.is_picture:
        brightness = np.atleast_3d(np.nan_to_num(file.values)).max(axis=2)
        mask = brightness > max(brightness.max() / 2, 0)
    else:
        mask = (file.values < 0) | (file.values > 0)
        if Path(path).suffix.lower() in _IMAGE_SUFFIXES:
            mask = np.atleast_3d(mask).max(axis=2)
    if not mask.any():
        raise ValueError(f"{Path(path).name}: the mask selects nothing. Set the valid cells to white, or 1.")
    return replace(file, values=mask)


def _read_npy(path: Path, missing: Sequence[float] | None) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")  # rejects pickled objects, and reads no data yet
    check_shape(array.shape)
    check_dtype(array.dtype)
    return StoredArray(np.array(array, order="C")).decode(missing)
