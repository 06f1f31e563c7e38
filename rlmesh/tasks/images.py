"""A row's pictures, checked, and measured by the model's processor."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import PIL.Image

from rlmesh.config.schema import ImagesConfig
from rlmesh.contracts import Image
from rlmesh.errors import ConfigError
from rlmesh.models.pictures import FORMATS, as_file, as_rgb, open_picture
from rlmesh.models.towers import load_processor
from rlmesh.tasks import image_files

# Before a run, this many pixels are decoded. Of the other pictures only the headers are read.
_CHECKED_PIXELS = 300_000_000
_REMEMBERED = 2048
_THUMBNAIL = (128, 128)


class Images:
    def __init__(self, model: Path, config: ImagesConfig) -> None:
        self.config, self.processor = config, load_processor(model, config.processor_args)
        self._measured: dict[str, Image] = {}  # by digest, without their data
        self._checked_pixels = 0

    def check(self, source: Any, folder: Path, where: str) -> None:
        """Quickly, and without fetching anything."""
        with self._naming(source, where):
            if isinstance(source, PIL.Image.Image):
                self._within_limit(source)
            elif not image_files.is_url(source):
                picture = self._within_limit(open_picture(image_files.read(source, folder)))
                self._checked_pixels += picture.width * picture.height
                if self._checked_pixels <= _CHECKED_PIXELS:
                    picture.load()

    def open(self, source: Any, folder: Path, where: str) -> Image:
        with self._naming(source, where):
            data = image_files.read(source, folder)
            digest = hashlib.sha256(data).hexdigest()
            if digest not in self._measured:
                if len(self._measured) >= _REMEMBERED:
                    del self._measured[next(iter(self._measured))]
                self._measured[digest] = self._measure(data, digest)
        return replace(self._measured[digest], name=image_files.name_of(source), data=data)

    def _measure(self, data: bytes, digest: str) -> Image:
        picture, processor = as_rgb(self._within_limit(open_picture(data))), self.processor
        found = processor(images=[picture], text=[processor.image_token], add_special_tokens=False)
        grid = None
        if "image_grid_thw" in found:
            _, rows, columns = (
                int(n) // processor.image_processor.merge_size for n in found["image_grid_thw"][0]
            )
            grid = rows, columns
        picture.thumbnail(_THUMBNAIL)
        return Image(
            name="",
            digest=digest,
            data=b"",
            tokens=tuple(map(int, found["input_ids"][0])),
            token=processor.image_token_id,
            grid=grid,
            thumbnail=as_file(picture, "JPEG"),
        )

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
            raise ConfigError(f"{where}: cannot use {which}: {cause}") from None
