import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from concept_bayes.domains import Grid
from concept_bayes.io.alignment import align_with_domain, apply_mask
from concept_bayes.io.stored_array import ArrayFile

LONGITUDES = 350 + np.arange(30) / 120


@pytest.mark.parametrize(
    ("data_coordinates", "mask_coordinates"),
    [
        (LONGITUDES.astype("f4"), LONGITUDES),
        (LONGITUDES, LONGITUDES.astype("f4")),
        (LONGITUDES, LONGITUDES.astype("f4").astype("f8")),
        (pd.date_range("2024", periods=30, unit="s"), pd.date_range("2024", periods=30, unit="ns")),
    ],
)
def test_apply_mask_matches_coordinates_to_their_precision(data_coordinates, mask_coordinates):
    values = np.arange(30.0)
    data = xr.DataArray(values, {"x": data_coordinates})[2:]
    mask = xr.DataArray(values % 3 > 0, {"x": mask_coordinates})[::-1].expand_dims(time=[0])
    assert_array_equal(apply_mask(ArrayFile(data), ArrayFile(mask)), np.where(values % 3, values, np.nan)[2:])


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        ({"x": [1, 2, 3]}, "lacks 1 of the 3 coordinates along 'x', such as 0"),
        ({"x": [0.2, 1.2, 2.2]}, "lacks 3 of the 3"),
        ({"lon": [0, 1, 2]}, "has the dimension 'lon'"),
    ],
)
def test_apply_mask_rejects_partial_match(coordinates, message):
    data, mask = xr.DataArray(np.ones(3), {"x": [0, 1, 2]}), xr.DataArray(np.ones(3, bool), coordinates)
    with pytest.raises(ValueError, match=message):
        apply_mask(ArrayFile(data), ArrayFile(mask))


def test_align_with_domain_reorders_every_slice_of_stack():
    values = np.arange(120.0).reshape(2, 30, 2)
    stack = xr.DataArray(values, {"example": [0, 1], "x": LONGITUDES, "y": [9, 8]})
    aligned = align_with_domain(stack, Grid(y=[8, 9], x=LONGITUDES.astype("f4")))
    assert_array_equal(aligned, values[..., ::-1].swapaxes(1, 2))
