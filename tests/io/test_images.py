import numpy as np
import pytest
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from concept_bayes.io.alignment import apply_mask
from concept_bayes.io.arrays import read_array_file, read_mask_file

GRAY = np.array([[0, 51, 255], [102, 204, 153]], dtype="uint8")
COLOR = np.dstack([GRAY, 255 - GRAY, GRAY[::-1]])


def build_nodata_tag(text):
    return 42113, "s", 0, text


def build_georeference(x=500.0, y=900.0):
    return [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, x, y, 0))]


@pytest.fixture
def write_tiff(tmp_path):
    def write(values, tags=(), name="a.tif", **options):
        tifffile.imwrite(tmp_path / name, values, extratags=tags, **options)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("dtype", "nodata", "text"),
    [
        ("u1", 255, "255"),
        ("i1", 127, "127"),
        ("u2", 7, "7"),
        ("i2", 32767, "32767"),
        ("i2", -9999, "-9999.0"),
        ("i4", 2**31 - 1, "2147483647"),
        ("u4", 2**32 - 1, "4294967295"),
        ("f4", -99.9, "-99.9"),
        ("f4", np.nan, "nan"),
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", np.finfo("f4").max, "3.40282e+38"),
        ("f8", np.finfo("f8").min, "-1.7976931348623157e+308"),
    ],
)
def test_read_tiff_masks_nodata(write_tiff, caplog, dtype, nodata, text):
    path = write_tiff(np.array([[0, nodata, 100]], dtype), [build_nodata_tag(text)])
    assert_array_equal(read_array_file(path).values, [[0, np.nan, 100]])
    assert not caplog.records


def test_read_tiff_ignores_nodata_outside_dtype(write_tiff):
    assert_array_equal(read_array_file(write_tiff(GRAY, [build_nodata_tag("-9999")])).values, GRAY)


def test_read_tiff_masks_omitted_tiles(write_tiff):
    tiles = iter([np.ones((16, 16), "i2"), None])
    path = write_tiff(tiles, [build_nodata_tag("32767")], shape=(16, 32), dtype="i2", tile=(16, 16))
    assert_array_equal(read_array_file(path).values[0], [1] * 16 + [np.nan] * 16)


def test_read_tiff_applies_internal_mask_and_skips_overviews(tmp_path):
    values = np.arange(16, dtype="i2").reshape(4, 4)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(values, metadata=None)
        file.write(values > 2, subfiletype=4, photometric="mask", metadata=None)
        file.write(values[::2, ::2], subfiletype=1, metadata=None)
        file.write(values[::2, ::2] > 2, subfiletype=5, photometric="mask", metadata=None)
    assert_array_equal(read_array_file(tmp_path / "a.tif").values, np.where(values > 2, values, np.nan))


def test_read_tiff_applies_nodata_scale_and_offset_by_band(write_tiff):
    metadata = """<GDALMetadata>
    <Item name="SCALE" sample="0" role="scale">0.5</Item><Item name="OFFSET" sample="1" role="offset">-3</Item>
    </GDALMetadata>"""
    tags = [(42112, "s", 0, metadata), build_nodata_tag("0")]
    path = write_tiff(np.uint16([[[10, 20], [0, 40]]]), tags, photometric="minisblack", planarconfig="contig")
    assert_array_equal(read_array_file(path).values, [[[5, 17], [np.nan, 37]]])


@pytest.mark.parametrize(
    ("dtype", "tags", "rescale", "white"),
    [
        ("u1", build_georeference(), None, 1),
        ("u2", build_georeference(), None, 1),
        ("i2", [], None, 1),
        ("u4", [], None, 1),
        ("u2", [], None, 65535),
        ("u2", [], False, 1),
        ("u1", build_georeference(), True, 255),
    ],
)
def test_read_tiff_rescales_only_pictures(write_tiff, dtype, tags, rescale, white):
    assert_allclose(
        read_array_file(write_tiff(GRAY.astype(dtype), tags), rescale=rescale).values, GRAY / white
    )


def test_read_png_keeps_stored_values_without_rescale(tmp_path):
    Image.fromarray(GRAY.astype("u2") * 10).save(tmp_path / "a.png")
    assert_array_equal(read_array_file(tmp_path / "a.png", rescale=False).values, GRAY * 10.0)


@pytest.mark.parametrize("factor", [1, 256, 257])
def test_read_tiff_applies_palette_to_pictures_only(write_tiff, factor):
    palette = np.tile(np.arange(255, -1, -1, dtype="u2") * factor, (3, 1))
    assert_allclose(read_array_file(write_tiff(GRAY, colormap=palette)).values, 1 - GRAY / 255)
    assert_array_equal(read_array_file(write_tiff(GRAY, build_georeference(), colormap=palette)).values, GRAY)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_array_applies_orientation(tmp_path, name, orientation):
    image = Image.fromarray(COLOR)
    image.getexif()[274] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    assert_allclose(read_array_file(tmp_path / name).values, np.asarray(ImageOps.exif_transpose(image)) / 255)


@pytest.mark.parametrize(("mode", "key"), [("L", 51), ("RGB", (51, 51, 51)), ("P", 51)])
def test_read_png_masks_transparent_color(tmp_path, mode, key):
    Image.fromarray(GRAY).convert(mode).save(tmp_path / "a.png", transparency=key)
    assert_allclose(read_array_file(tmp_path / "a.png").values, np.where(GRAY == 51, np.nan, GRAY / 255))


def test_read_tiff_divides_premultiplied_colors_by_alpha(write_tiff):
    pixels = np.uint8([[[51, 0, 17, 51], [0, 0, 0, 0]]])
    path = write_tiff(pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert_allclose(read_array_file(path).values, [[[1, 0, 1 / 3], [np.nan] * 3]])


@pytest.mark.parametrize("compression", ["raw", "jpeg"])
def test_read_tiff_rejects_cmyk(tmp_path, compression):
    Image.fromarray(COLOR).convert("CMYK").save(tmp_path / "a.tif", compression=compression)
    with pytest.raises(ValueError, match=r"CMYK\. Save it as greyscale or RGB"):
        read_array_file(tmp_path / "a.tif")


def test_read_tiff_ignores_files_named_in_ome_metadata(write_tiff):
    write_tiff(GRAY, name="other.tif")
    description = """<?xml version="1.0"?><OME UUID="urn:uuid:1"><Image ID="Image:0">
    <Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="3" SizeY="2" SizeC="1" SizeZ="1" SizeT="1">
    <TiffData IFD="0" PlaneCount="1"><UUID FileName="other.tif">urn:uuid:2</UUID></TiffData>
    </Pixels></Image></OME>"""
    path = write_tiff(255 - GRAY, description=description, metadata=None)
    assert_allclose(read_array_file(path).values, 1 - GRAY / 255)


def test_read_mask_selects_every_nonzero_class_of_geotiff(write_tiff):
    path = write_tiff(np.uint8([[0, 1, 7, 255]]), [build_nodata_tag("255")])
    assert_array_equal(read_mask_file(path).values, [[False, True, True, False]])


def test_apply_mask_matches_geotiff_by_map_coordinates(write_tiff, tmp_path):
    data = read_array_file(write_tiff(GRAY, build_georeference()))
    expected = np.where(GRAY > 100, GRAY, np.nan)
    padded = write_tiff(np.pad(GRAY > 100, 1).astype("u1"), build_georeference(470, 930), "padded.tif")
    assert_array_equal(apply_mask(data, read_mask_file(padded)), expected)
    south_up = xr.DataArray(1 * (GRAY[::-1] > 100), {"north": [855, 885], "east": [515, 545, 575]}, name="v")
    south_up.to_netcdf(tmp_path / "mask.nc")
    assert_array_equal(apply_mask(data, read_mask_file(tmp_path / "mask.nc")), expected)
    with pytest.raises(ValueError, match="the mask lacks 1 of the 3 coordinates along 'x'"):
        apply_mask(data, read_mask_file(write_tiff(GRAY, build_georeference(530), "shifted.tif")))
