import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.io import netcdf_file

from concept_bayes.io.arrays import read_array_file

NAN = np.nan
PACKING = {"scale_factor": np.float32(0.5), "add_offset": np.float32(100)}


@pytest.fixture(params=["classic", "hdf5"])
def write_variable(request, tmp_path):
    """Write values and attributes exactly as given, in each of the two formats."""

    def write(values, attributes):
        with netcdf_file(path := tmp_path / "classic.nc", "w") as file:
            file.createDimension("x", len(values))
            variable = file.createVariable("v", values.dtype, ("x",))
            variable[:] = values
            for name, value in attributes.items():
                setattr(variable, name, value)
        if request.param == "hdf5":
            dataset = xr.load_dataset(path, decode_cf=False)
            encoding = {} if "_FillValue" in attributes else {"v": {"_FillValue": None}}
            dataset.to_netcdf(path := tmp_path / "hdf5.nc", engine="h5netcdf", encoding=encoding)
        return path

    return write


@pytest.mark.parametrize(
    ("values", "attributes", "expected"),
    [
        (np.float32([1, 9.969209968386869e36]), {}, [1, NAN]),
        (np.float64([1, 9.969209968386869e36]), {}, [1, NAN]),
        (np.int32([1, -2147483647]), {}, [1, NAN]),
        (np.int16([2, -32767]), PACKING, [101, NAN]),
        (np.int16([-32767, -32000, 5]), {"_FillValue": np.int16(5)}, [-32767, -32000, NAN]),
        (np.int8([-127, -100, 90]), {}, [-127, -100, 90]),
        (
            np.float32([1, 7, 8, 9]),
            {"_FillValue": np.float32(7), "missing_value": [8.0, 9.0]},
            [1, NAN, NAN, NAN],
        ),
        (np.float32([1, 0.3]), {"missing_value": np.float64(0.3)}, [1, NAN]),
        (np.float32([-1, 0, 0.1, 1]), {"valid_range": np.float64([0, 0.1])}, [NAN, 0, 0.1, NAN]),
        (np.int16([-1, 0, 9]), {"valid_min": np.int16(0)}, [NAN, 0, 9]),
        (np.int16([2, 10, 12]), PACKING | {"valid_max": np.int16(10)}, [101, 105, NAN]),
        (np.int16([-2, 0, 10, 12]), PACKING | {"valid_range": np.float32([100, 105])}, [NAN, 100, 105, NAN]),
        (np.int8([1, -56, -1]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 200, NAN]),
    ],
)
def test_read_netcdf_follows_attribute_conventions(write_variable, values, attributes, expected):
    assert_allclose(read_array_file(write_variable(values, attributes)).values, expected)


def test_read_netcdf_rejects_outlying_default_fill_of_bytes(write_variable):
    with pytest.raises(ValueError, match=r"missing = \[-127\]"):
        read_array_file(write_variable(np.int8([1, 2, -127]), {}))


def test_read_netcdf_names_unsupported_calendar(tmp_path):
    time = ("time", [0, 1], {"units": "days since 2000-01-01", "calendar": "360_day"})
    xr.Dataset({"v": ("time", [1.0, 2])}, {"time": time}).to_netcdf(tmp_path / "a.nc")
    with pytest.raises(ValueError, match=r"calendar '360_day'.*Convert it"):
        read_array_file(tmp_path / "a.nc")


@pytest.mark.parametrize("feature", ["link", "virtual", "storage"])
def test_read_netcdf_rejects_data_in_other_files(tmp_path, feature):
    other_path = str(tmp_path / "other.h5")
    with h5py.File(other_path, "w") as file:
        file["v"] = np.ones(2)
    with h5py.File(tmp_path / "a.nc", "w") as file:
        if feature == "link":
            file["v"] = h5py.ExternalLink(other_path, "v")
        elif feature == "storage":
            file.create_dataset("v", (2,), "f8", external=[(other_path, 0, 16)])
        else:
            layout = h5py.VirtualLayout((2,), "f8")
            layout[:] = h5py.VirtualSource(other_path, "v", (2,))
            file.create_virtual_dataset("v", layout)
    with pytest.raises(ValueError, match="'v' is stored in another file"):
        read_array_file(tmp_path / "a.nc")
