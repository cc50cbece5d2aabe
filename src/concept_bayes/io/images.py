"""PNG, TIFF and GeoTIFF files, as arrays of shape (row, column) or (row, column, channel)."""

import logging
import struct
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from concept_bayes.domains.values import MAX_NODES
from concept_bayes.io.missing_codes import match_codes
from concept_bayes.io.stored_array import (
    ArrayFile,
    StoredArray,
    UnsupportedArrayError,
    check_dtype,
    check_shape,
)

_MAX_CHANNELS = 4  # RGBA, at the limit of MAX_NODES pixels
_GIS_TAGS = (
    "GeoKeyDirectoryTag",
    "ModelPixelScaleTag",
    "ModelTiepointTag",
    "ModelTransformationTag",
    "GDAL_METADATA",
    "GDAL_NODATA",
)
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_PIXEL_IS_POINT = 2  # GeoTIFF's raster type whose tiepoint is the centre of a pixel, not its corner


def read_png(path: Path, missing: Sequence[float] | None, rescale: bool | None) -> ArrayFile:
    """Read a PNG file. It is a picture unless `rescale` is False."""
    with path.open("rb") as file:
        signature, width, height, bit_depth, color_type = struct.unpack(">4s12xIIBB", file.read(26))
    if signature != b"\x89PNG":
        raise ValueError("it has no PNG signature")
    check_shape((height, width))
    with Image.open(path, formats=["PNG"]) as image:
        if getattr(image, "is_animated", False):
            raise UnsupportedArrayError("it holds several images. Save one frame.")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))  # Pillow truncates 16-bit colour
    white = np.iinfo(samples.dtype).max
    if color_type == 0 and bit_depth < 8:  # the decoder expands these to 8 bits
        samples, white = samples // (255 // (2**bit_depth - 1)), 2**bit_depth - 1
    has_alpha = samples.shape[2] in (2, 4)
    stored = StoredArray(
        samples[..., :-1] if has_alpha else samples,
        is_missing=samples[..., -1:] == 0 if has_alpha else False,
        may_have_codes=rescale is False,
    )
    pixels = stored.decode(missing) / (1 if rescale is False else white)
    return ArrayFile(_arrange_pixels(pixels, orientation), is_picture=rescale is not False)


def read_tiff(path: Path, missing: Sequence[float] | None, rescale: bool | None) -> ArrayFile:
    """Read a TIFF file. By default it is a picture unless it has GIS tags, or signed or 32-bit integers."""
    with _open_tiff(path) as file:
        pages = [page.aspage() for page in file.pages]
        page = _select_page(file)
        nodata = _parse_nodata(page)
        if nodata is not None:
            page.nodata = nodata  # fills the tiles that a sparse file omits
        samples = _read_samples(page)
        alpha_index = _find_alpha_index(page)
        bands = samples if alpha_index is None else np.delete(samples, alpha_index, axis=2)
        is_missing = match_codes(bands, [] if nodata is None else [nodata])
        if alpha_index is not None:
            is_missing |= samples[..., [alpha_index]] == 0
        for mask_page in pages:
            if mask_page.is_mask and not mask_page.is_reduced:
                is_missing |= _read_samples(mask_page) == 0

        has_picture_dtype = samples.dtype.kind == "f" or np.can_cast(samples.dtype, np.uint16)
        is_picture = has_picture_dtype and not any(tag in page.tags for tag in _GIS_TAGS)
        is_picture = is_picture if rescale is None else rescale
        may_have_codes = not is_picture or samples.dtype.kind == "f"
        stored = _apply_gdal_metadata(page, StoredArray(bands, is_missing, may_have_codes=may_have_codes))
        pixels = stored.decode(missing)
        if alpha_index is not None and tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # premultiplied
            opacity = samples[..., [alpha_index]] / _get_white_level(page, samples.dtype)
            pixels /= np.where(opacity > 0, opacity, 1)
        if is_picture:
            pixels = _convert_to_brightness(page, pixels, samples.dtype)
        orientation = page.tags.valueof("Orientation", 1)
        coordinates = _compute_coordinates(page) if orientation == 1 else None
        return ArrayFile(_arrange_pixels(pixels, orientation), is_picture, coordinates)


@contextmanager
def _open_tiff(path: Path) -> Generator[tifffile.TiffFile]:
    def is_relevant(record: logging.LogRecord) -> bool:
        return "GDAL_NODATA" not in record.getMessage()  # `_parse_nodata` reads the tag instead

    tifffile.logger().addFilter(is_relevant)
    try:
        # The metadata of these three dialects would make tifffile open other files.
        with tifffile.TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
            yield file
    finally:
        tifffile.logger().removeFilter(is_relevant)


def _select_page(file: tifffile.TiffFile) -> tifffile.TiffPage:
    """Return the only image that is neither a mask nor an overview."""
    images = [series for series in file.series if not (series.keyframe.is_mask or series.keyframe.is_reduced)]
    page = (images or file.series)[0].keyframe
    if len(images) > 1 or any(series.size != page.size for series in images) or page.imagedepth > 1:
        raise UnsupportedArrayError("it holds several images. Save one of them, or save the stack as .npy.")
    color_space = tifffile.PHOTOMETRIC(page.photometric).name
    is_decoded_as_rgb = color_space == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG
    if color_space not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE") and not is_decoded_as_rgb:
        name = "CMYK" if color_space == "SEPARATED" else color_space
        raise UnsupportedArrayError(f"its colour space is {name}. Save it as greyscale or RGB.")
    return page


def _read_samples(page: tifffile.TiffPage) -> np.ndarray:
    check_shape((page.imagelength, page.imagewidth))
    check_shape(page.shape, _MAX_CHANNELS * MAX_NODES)
    planes = page.asarray(squeeze=False)  # separate samples, depth, row, column, interleaved samples
    check_dtype(planes.dtype)
    return np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, page.samplesperpixel)


def _parse_nodata(page: tifffile.TiffPage) -> float | None:
    """Return the GDAL_NODATA value, unless no sample can equal it. tifffile replaces some values by 0."""
    text = page.tags.valueof("GDAL_NODATA", "").strip()
    if not text or page.dtype is None:
        return None
    nodata = float(text.replace(",", "."))
    if page.dtype.kind == "f":
        limit = float(np.finfo(page.dtype).max)
        return float(np.clip(nodata, -limit, limit)) if np.isfinite(nodata) else nodata
    limits = np.iinfo(np.uint8 if page.dtype.kind == "b" else page.dtype)
    return int(nodata) if nodata.is_integer() and limits.min <= nodata <= limits.max else None


def _find_alpha_index(page: tifffile.TiffPage) -> int | None:
    extra_samples = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    return next((index for index, sample in extra_samples if sample in _ALPHA_SAMPLES), None)


def _apply_gdal_metadata(page: tifffile.TiffPage, stored: StoredArray) -> StoredArray:
    """Add the scale and offset of each band, and the nodata colour, from the GDAL_METADATA tag."""
    band_count = stored.values.shape[2]
    factors, is_missing = {"scale": np.ones(band_count), "offset": np.zeros(band_count)}, stored.is_missing
    for item in ElementTree.fromstring(page.tags.valueof("GDAL_METADATA") or "<empty/>").iter("Item"):
        role, band = item.get("role", ""), int(item.get("sample", 0))
        if role in factors and band < band_count:
            factors[role][band] = float(item.text or "")
        elif item.get("name") == "NODATA_VALUES":
            color = np.array((item.text or "").split(), dtype=float)[:band_count]
            is_missing = is_missing | (stored.values == color).all(axis=2, keepdims=True)
    return replace(stored, is_missing=is_missing, scale=factors["scale"], offset=factors["offset"])


def _get_white_level(page: tifffile.TiffPage, dtype: np.dtype) -> int:
    if isinstance(page.bitspersample, tuple):  # tifffile expands RGB565 to the range of the dtype
        return int(np.iinfo(dtype).max)
    return 1 if dtype.kind == "f" else 2 ** (page.bitspersample - (dtype.kind == "i")) - 1


def _convert_to_brightness(page: tifffile.TiffPage, pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scale samples so that black is 0 and white is 1."""
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        # The specification has 16-bit entries, but writers also store 8 bits in the low or the high byte.
        palette = page.colormap.T
        white = 0xFF if palette.max() <= 0xFF else 0xFFFF if (palette % 256).any() else 0xFF00
        indices = pixels[..., :1]
        return np.where(
            np.isnan(indices), np.nan, palette[np.nan_to_num(indices[..., 0]).astype(int)] / white
        )
    brightness = pixels / _get_white_level(page, dtype)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and dtype.kind != "f":
        brightness[..., 0] = 1 - brightness[..., 0]
    return brightness


def _compute_coordinates(page: tifffile.TiffPage) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the map coordinates of the rows and columns, if the raster is aligned with the map's axes."""
    pixel_size, tiepoint = page.tags.valueof("ModelPixelScaleTag"), page.tags.valueof("ModelTiepointTag")
    matrix = page.tags.valueof("ModelTransformationTag")
    if pixel_size is not None and tiepoint is not None:
        x_step, y_step = pixel_size[0], -pixel_size[1]
        x_origin, y_origin = tiepoint[3] - tiepoint[0] * x_step, tiepoint[4] - tiepoint[1] * y_step
    elif matrix is not None and matrix[1] == matrix[4] == 0:
        x_step, x_origin, y_step, y_origin = matrix[0], matrix[3], matrix[5], matrix[7]
    else:
        return None
    center = 0 if (page.geotiff_tags or {}).get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT else 0.5
    rows, columns = np.arange(page.imagelength) + center, np.arange(page.imagewidth) + center
    return y_origin + y_step * rows, x_origin + x_step * columns


def _arrange_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the Orientation tag of TIFF and Exif, and drop the channel axis if all channels are equal."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    is_gray = np.array_equal(pixels, np.broadcast_to(pixels[..., :1], pixels.shape), equal_nan=True)
    return np.ascontiguousarray(pixels[..., 0] if is_gray else pixels)
