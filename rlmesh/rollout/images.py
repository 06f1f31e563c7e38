"""Check and load a row's images, and ask the model's processor how many tokens each takes."""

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

# Before a run, this many pixels are decoded. Of the other images only the headers are read.
_CHECKED_PIXELS = 300_000_000
_CACHED_SIZES = 1024
_THUMBNAIL_SIZE = (128, 128)


class ImageError(ConfigError):
    """An image cannot be used. The message names it and its row."""


class ImageLoader:
    """Loads images for one vision model.

    A `source` is a path, a URL, bytes or a PIL image. A relative path starts from `folder`, and
    `where` names the row in an ImageError.
    """

    def __init__(self, model: Path, config: ImagesConfig) -> None:
        self.config = config
        self.processor = load_processor(model, config.processor_args)
        self._cached_tokens_and_grid = lru_cache(_CACHED_SIZES)(self.tokens_and_grid)
        self._checked_pixels = 0

    def check(self, source: Any, folder: Path, where: str) -> str:
        """Check an image quickly, and return a digest of its contents, or of its unfetched URL."""
        with self._as_image_error(source, where):
            if isinstance(source, PIL.Image.Image):
                self._check_size(source)
                return digest(source)
            if image_files.is_url(source):
                return digest(source)
            data = image_files.read(source, folder)
            image = open_image(data)
            self._check_size(image)
            self._checked_pixels += image.width * image.height
            if self._checked_pixels <= _CHECKED_PIXELS:
                image.load()
            return digest(data)

    def load(self, source: Any, folder: Path, where: str) -> Image:
        """Read and decode an image, and return it with the tokens that stand for it in a prompt."""
        with self._as_image_error(source, where):
            data = image_files.read(source, folder)
            image = open_image(data)
            self._check_size(image)
            image = to_rgb(image)
            tokens, grid = self._cached_tokens_and_grid(image.size)
        image.thumbnail(_THUMBNAIL_SIZE)
        return Image(
            name=image_files.name_of(source),
            digest=hashlib.sha256(data).hexdigest(),
            data=data,
            tokens=tokens,
            token=self.processor.image_token_id,
            grid=grid,
            thumbnail=encode_image(image, "JPEG"),
        )

    def tokens_and_grid(self, size: tuple[int, int]) -> tuple[tuple[int, ...], Any]:
        """Return `Image.tokens` and `Image.grid`, which depend on nothing but the image's size."""
        processor = self.processor
        blank = PIL.Image.new("RGB", size)
        inputs = processor(images=[blank], text=[processor.image_token], add_special_tokens=False)
        grid = None
        if "image_grid_thw" in inputs:
            merged = inputs["image_grid_thw"][0][1:] // processor.image_processor.merge_size
            grid = tuple(merged.tolist())
        return tuple(map(int, inputs["input_ids"][0])), grid

    def _check_size(self, image: PIL.Image.Image) -> None:
        if image.width * image.height > self.config.max_pixels:
            raise ValueError(
                f"its {image.width} x {image.height} pixels are more than "
                f"images.max_pixels={self.config.max_pixels}"
            )

    @contextmanager
    def _as_image_error(self, source: Any, where: str) -> Iterator[None]:
        """Refuse a URL unless those are allowed, and turn any error of the block into ImageError.

        Pillow's readers raise errors of many kinds.
        """
        name = image_files.name_of(source)
        try:
            if image_files.is_url(source) and not self.config.fetch_urls:
                raise ValueError("it is a URL; set images.fetch_urls to download those")
            yield
        except Exception as error:
            cause = str(error)
            if isinstance(error, PIL.UnidentifiedImageError):
                cause = f"it is not a {', '.join(FORMATS[:-1])} or {FORMATS[-1]} file"
            which = "an image" if name == "image" else f"the image {name!r:.200}"
            raise ImageError(f"{where}: cannot use {which}: {cause}") from None
