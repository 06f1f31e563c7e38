"""A row's pictures, checked, and measured by the model's processor."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import PIL.Image

from rlmesh.config.schema import ImagesConfig
from rlmesh.data import image_files
from rlmesh.errors import ConfigError
from rlmesh.models.vision.images import FORMATS, encode_image, open_image, to_rgb
from rlmesh.models.vision.towers import load_processor
from rlmesh.rollout.digests import digest
from rlmesh.types import Image

# Before a run, this many pixels are decoded. Of the other pictures only the headers are read.
_CHECKED_PIXELS = 300_000_000
_REMEMBERED_SIZES = 1024
_THUMBNAIL = (128, 128)


class ImageError(ConfigError):
    """It names the row."""


class ImageLoader:
    def __init__(self, model: Path, config: ImagesConfig) -> None:
        self.config, self.processor = config, load_processor(model, config.processor_args)
        self._measure = lru_cache(_REMEMBERED_SIZES)(self._tokens_and_grid)
        self._checked_pixels = 0

    def check(self, source: Any, folder: Path, where: str) -> str:
        """Check a picture quickly, and return a digest of its contents, or of its unfetched URL."""
        with self._naming(source, where):
            if isinstance(source, PIL.Image.Image):
                return digest(self._within_limit(source))
            if image_files.is_url(source):
                return digest(source)
            data = image_files.read(source, folder)
            picture = self._within_limit(open_image(data))
            self._checked_pixels += picture.width * picture.height
            if self._checked_pixels <= _CHECKED_PIXELS:
                picture.load()
            return digest(data)

    def open(self, source: Any, folder: Path, where: str) -> Image:
        with self._naming(source, where):
            data = image_files.read(source, folder)
            picture = to_rgb(self._within_limit(open_image(data)))
            tokens, grid = self._measure(picture.size)
        picture.thumbnail(_THUMBNAIL)
        return Image(
            name=image_files.name_of(source),
            digest=hashlib.sha256(data).hexdigest(),
            data=data,
            tokens=tokens,
            token=self.processor.image_token_id,
            grid=grid,
            thumbnail=encode_image(picture, "JPEG"),
        )

    def _tokens_and_grid(self, size: tuple[int, int]) -> tuple[tuple[int, ...], Any]:
        """They depend on nothing but a picture's size."""
        processor, blank, grid = self.processor, PIL.Image.new("RGB", size), None
        found = processor(images=[blank], text=[processor.image_token], add_special_tokens=False)
        if "image_grid_thw" in found:
            merged = found["image_grid_thw"][0][1:] // processor.image_processor.merge_size
            grid = tuple(merged.tolist())
        return tuple(map(int, found["input_ids"][0])), grid

    def _within_limit(self, picture: PIL.Image.Image) -> PIL.Image.Image:
        if picture.width * picture.height > self.config.max_pixels:
            raise ValueError(
                f"its {picture.width} x {picture.height} pixels are more than "
                f"images.max_pixels={self.config.max_pixels}"
            )
        return picture

    @contextmanager
    def _naming(self, source: Any, where: str) -> Iterator[None]:
        """Pillow's readers raise errors of many kinds."""
        name = image_files.name_of(source)
        try:
            if image_files.is_url(source) and not self.config.fetch_urls:
                raise ValueError("it is a URL; set images.fetch_urls to download those")
            yield
        except Exception as error:
            is_other = isinstance(error, PIL.UnidentifiedImageError)
            cause = (
                f"it is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file"
                if is_other
                else error
            )
            which = "an image" if name == "image" else f"the image {name!r:.200}"
            raise ImageError(f"{where}: cannot use {which}: {cause}") from None
