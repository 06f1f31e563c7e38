"""An image file as the upright RGB picture that a person would see."""

import io
import warnings

import numpy as np
import PIL.Image
from PIL import ImageOps

# Not every format that Pillow knows: for some it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def open_image(data: bytes) -> PIL.Image.Image:
    """Only its header is read so far."""
    with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
        return PIL.Image.open(io.BytesIO(data), formats=FORMATS)


def to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Turned as its EXIF data says, and on white where it is transparent."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow would clip it at 255
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def encode_image(picture: PIL.Image.Image, kind: str) -> bytes:
    """Its pixels, without any metadata."""
    plain = picture.copy()
    plain.info = {}
    plain.save(file := io.BytesIO(), kind)
    return file.getvalue()
