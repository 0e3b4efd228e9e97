"""Finds the picture that a record names, and decodes it as a viewer shows it."""

import base64
import contextlib
import io
import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from shardwise._data.errors import RecordError
from shardwise._data.values import as_text
from shardwise._utils.input_errors import first_line

Picture = Path | bytes  # A picture's file, or the contents of one that its record holds.

MOST_PIXELS = 80_000_000
MOST_BYTES = 256 << 20
# Pillow hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".tif", *(f".{name.lower()}" for name in FORMATS))

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors leave megabytes of XMP.

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LONGEST_PATH = 1024
_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")
_URL = re.compile(r"\s*[a-z][a-z\d+.-]+://", re.IGNORECASE)


def picture_in(cell: Any, folder: Path | None) -> Picture:
    """Reads a path, a `data:` URL or an image cell of `datasets`.

    Args:
        folder: Paths are relative to this. A dataset on the hub has none, and may name no file.
    """
    if isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, ("bytes", "path", "url"))), cell)
    if isinstance(cell, bytes):
        return cell
    if not (isinstance(cell, str) and as_text(cell, "images").strip()) or "\0" in cell:
        raise RecordError(f'a picture must be a path such as "cats/1.jpg", got {cell!r:.60}')
    if found := _DATA_URL.match(cell):
        try:
            return base64.b64decode(cell[found.end() :])
        except ValueError:
            raise RecordError(f"the picture {cell!r:.40} is not valid base64") from None
    if cell.startswith("file:///"):
        cell = urllib.parse.unquote(cell.removeprefix("file://"))
    if _URL.match(cell):
        raise RecordError(
            f"the picture {cell!r:.100} is a URL, and those are not fetched; download it, and give "
            "its path"
        )
    if len(cell) > _LONGEST_PATH:
        raise RecordError(
            f"the picture {cell!r:.40} is too long for a path; if it is base64, put "
            '"data:image/png;base64," before it'
        )
    if folder is None:
        raise RecordError(
            f"the picture {cell!r:.100} is a path, which a dataset on the hub cannot have; "
            "download the dataset, and name its files in data.path"
        )
    return folder / str(cell).strip()


def name_of(picture: Picture) -> str:
    return str(picture) if isinstance(picture, Path) else f"of {len(picture):,} bytes"


def contents_of(picture: Picture) -> bytes:
    if isinstance(picture, bytes):
        return picture
    try:
        size = picture.stat().st_size
        if not picture.is_file():
            raise RecordError(f"the picture {picture} is not a file")
        if size > MOST_BYTES:
            raise RecordError(
                f"the picture {picture} has {size:,} bytes, and the limit is {MOST_BYTES:,}; "
                "scale it down"
            )
        return picture.read_bytes()
    except OSError as error:
        raise RecordError(
            f"cannot read the picture {picture} ({os.strerror(error.errno or 0)}); correct its "
            "path, which is relative to the data's file, or remove the record"
        ) from error


def decoded(contents: bytes, name: str) -> Image.Image:
    """Returns it upright and in RGB, with white behind what is transparent."""
    try:
        image = Image.open(io.BytesIO(contents), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError(f"{image.width:,} x {image.height:,}")
        image.load()
        return _in_rgb(_upright(image))
    except Image.DecompressionBombError as error:
        raise RecordError(
            f"the picture {name} is too large, with more than {MOST_PIXELS:,} pixels; scale it down"
        ) from error
    except UnidentifiedImageError as error:
        raise RecordError(
            f"the picture {name} is damaged, or in none of the formats {', '.join(FORMATS)}; "
            "convert or replace it"
        ) from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise RecordError(
            f"the picture {name} is truncated or damaged ({first_line(error)}); replace it, or "
            "remove the record"
        ) from error


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the metadata back, and fails on any sloppy tag."""
    with contextlib.suppress(Exception):  # A viewer ignores metadata that it cannot read.
        if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            return image.transpose(turn)
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    # `convert` would clip these to 8 bits, and not scale them.
    if image.mode.startswith("I"):
        transparent = image.info.pop("transparency", None)
        deep = image.convert("I")
        image = deep.point(lambda value: value / 257 + 0.5).convert("L")
        if transparent is not None:
            image.putalpha(Image.fromarray(np.asarray(deep) != transparent))
    elif image.mode == "F":
        image = image.point(lambda value: value * 255 + 0.5).convert("L")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # A viewer ignores a broken profile too.
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
