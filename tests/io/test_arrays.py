import struct

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from concept_bayes.io.arrays import read_array_file, read_mask_file

GRAY = np.array([[0, 51, 255], [102, 204, 153]], dtype="uint8")
COLOR = np.dstack([GRAY, 255 - GRAY, GRAY[::-1]])


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_read_array_is_equal_for_every_grayscale_mode(tmp_path, mode, suffix):
    Image.fromarray(GRAY).convert(mode).save(tmp_path / f"a{suffix}", compression="tiff_lzw")
    assert_allclose(read_array_file(tmp_path / f"a{suffix}").values, GRAY / 255)


def test_read_array_preserves_16_bit_color(tmp_path):
    pixels = COLOR.astype("uint16") * 200 + 1
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    tifffile.imwrite(
        tmp_path / "a.tif", np.moveaxis(pixels, 2, 0), photometric="rgb", planarconfig="separate"
    )
    for name in ["a.png", "a.tif"]:
        assert_allclose(read_array_file(tmp_path / name).values, pixels / 65535)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_array_masks_transparent_pixels(tmp_path, name):
    Image.fromarray(np.dstack([COLOR, GRAY])).save(tmp_path / name)
    assert_allclose(
        read_array_file(tmp_path / name).values, np.where(GRAY[..., None] > 0, COLOR / 255, np.nan)
    )


def test_read_array_applies_tiff_nodata_and_miniswhite(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.array([[400.5, -9999]], "f4"), extratags=[(42113, "s", 0, "-9999")]
    )
    assert_array_equal(read_array_file(tmp_path / "a.tif").values, [[400.5, np.nan]])
    tifffile.imwrite(tmp_path / "b.tif", 255 - GRAY, photometric="miniswhite")
    assert_allclose(read_array_file(tmp_path / "b.tif").values, GRAY / 255)


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_read_array_preserves_netcdf_coordinates(tmp_path, engine):
    array = xr.DataArray(GRAY / 2, {"time": pd.date_range("2024", periods=2), "x": [3.0, 2.0, 1.0]})
    xr.Dataset({"a": array, "b": array + 1}).to_netcdf(tmp_path / "a.nc", engine=engine)
    xr.testing.assert_equal(read_array_file(tmp_path / "a.nc", "a").values, array)
    xr.testing.assert_equal(read_mask_file(tmp_path / "a.nc", "a").values, array != 0)
    with pytest.raises(ValueError, match=r"Set variable to one of \['a', 'b'\]"):
        read_array_file(tmp_path / "a.nc")


def test_read_mask_is_equal_for_every_format(tmp_path):
    mask = GRAY > 127
    np.save(tmp_path / "a.npy", mask)
    for name, pixels in {"b.png": mask, "c.png": mask.astype("uint8"), "d.png": GRAY, "e.tif": mask}.items():
        Image.fromarray(pixels).save(tmp_path / name)
    for path in tmp_path.iterdir():
        assert_array_equal(read_mask_file(path).values, mask, strict=True)


def test_read_array_rejects_pickles_stacks_and_jpeg(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], dtype=object))
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((5, 6, 7), "uint8"))
    for name, message in [
        ("a.npy", "Python objects"),
        ("a.tif", "several images"),
        ("a.jpg", "must be a .npy"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_array_file(tmp_path / name)


def test_read_array_rejects_oversized_image_before_decoding(tmp_path):
    png = bytes(imagecodecs.png_encode(GRAY))
    (tmp_path / "a.png").write_bytes(png[:16] + struct.pack(">II", 10**5, 10**5) + png[24:])
    Image.new("1", (4097, 4096)).save(tmp_path / "a.tif", compression="tiff_lzw")
    for name in ["a.png", "a.tif"]:
        with pytest.raises(ValueError, match="limit of 16,777,216"):
            read_array_file(tmp_path / name)


@pytest.mark.parametrize("suffix", [".npy", ".nc", ".png", ".tif"])
def test_read_array_names_missing_or_damaged_file(tmp_path, suffix):
    with pytest.raises(ValueError, match="Cannot open"):
        read_array_file(tmp_path / f"a{suffix}")
    (tmp_path / f"a{suffix}").write_text("not an array " * 9)
    with pytest.raises(ValueError, match=f"a{suffix} is damaged"):
        read_array_file(tmp_path / f"a{suffix}")
