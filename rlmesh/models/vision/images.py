"""Decode an image file into the upright RGB image that a person would see."""

import io
import warnings

import numpy as np
import PIL.Image
from PIL import ImageOps

# Not every format that Pillow knows: for some it would start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def open_image(data: bytes) -> PIL.Image.Image:
    """Open an image file's bytes. Only the header is read until the pixels are used."""
    with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
        return PIL.Image.open(io.BytesIO(data), formats=FORMATS)


def to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Convert to RGB, rotated as the EXIF data says, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def encode_image(image: PIL.Image.Image, file_format: str) -> bytes:
    """Return a file in this format that has the image's pixels and none of its metadata."""
    stripped = image.copy()
    stripped.info = {}
    file = io.BytesIO()
    stripped.save(file, file_format)
    return file.getvalue()
