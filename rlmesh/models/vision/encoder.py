"""Images to features. Each is encoded alone and whole, by every rank that needs any of it.

So every role gives its libraries the same shapes, and gets the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.metadata import on_device
from rlmesh.kernels.registry import Kernels
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.images import open_image, to_rgb
from rlmesh.models.vision.inputs import Part
from rlmesh.models.vision.towers import load_modules, load_processor
from rlmesh.types import Image

# A process's own, before its rank takes a share: on a CPU their number decides some bits.
_THREADS = torch.get_num_threads()
CACHE_BYTES_PER_WEIGHT = 4  # of the tower's, for what it has made of recent images


class Vision(nn.Module):
    """The weights of the tower and the projector, whole on every rank of a `tp` group."""

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__()
        assert spec.vision is not None
        self.folder, self.spec, self.kernels = spec.folder, spec.vision, kernels
        self.parts = load_modules(spec.folder)
        self.tower, self.projector = (
            nn.ParameterList(torch.empty(p.shape) for p in part.parameters()) for part in self.parts
        )
        for name, weight in self.named_weights():
            if self.spec.is_frozen(name):
                weight.requires_grad_(False).data = weight.data.to(kernels.dtype)
        self._recent: dict[str, list[Tensor]] = {}  # by digest, the oldest first

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """By their names in the folder."""
        for part, weights in zip(self.parts, (self.tower, self.projector), strict=True):
            for (name, _), weight in zip(part.named_parameters(), weights, strict=True):
                yield f"model.{name}", weight

    def invalidate_cache(self) -> None:
        """For whoever overwrites the weights that learn."""
        if self.spec.trains == "all":
            self._recent.clear()

    def forward(
        self, embeddings: Tensor, parts: Sequence[Part]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The embeddings [T, D] with the images', their rows, and what each layer adds to those."""
        rows = np.concatenate([np.arange(0), *(part.rows for part in parts)])
        index = on_device(rows, embeddings.device)
        if not parts:
            # FSDP and the optimizer need a gradient for each weight from each pass.
            learning = [p for p in self.parameters() if p.requires_grad and torch.is_grad_enabled()]
            return embeddings + 0 * sum(p.flatten()[0] for p in learning), index, []
        images = {part.image.digest: part.image for part in parts}
        features = {digest: self._features(image) for digest, image in images.items()}
        pieces = (
            [level[first : first + len(rows)] for level in features[image.digest]]
            for image, first, rows in parts
        )
        first, *deep = (torch.cat(level) for level in zip(*pieces, strict=True))
        return embeddings.index_copy(0, index, first), index, deep

    def _features(self, image: Image) -> list[Tensor]:
        if not self.tower[0].requires_grad:
            states = self._recent.pop(image.digest, None) or self._encode(image)
            self._remember(image.digest, states)
        elif torch.is_grad_enabled():  # one image's activations at a time
            states = checkpoint(self._encode, image, use_reentrant=False, preserve_rng_state=False)
        else:
            states = self._encode(image)
        states = [state.to(self._operands) for state in states]
        return [x.float() for x in self._call(self.parts.projector, self.projector, states)]

    def _encode(self, image: Image) -> list[Tensor]:
        picture, device = to_rgb(open_image(image.data)), self.tower[0].device
        inputs = self._processor(images=[picture], return_tensors="pt")
        inputs = {name: x.to(device) for name, x in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._operands)
        return self._call(self.parts.tower, self.tower, **inputs)

    def _call(
        self, part: nn.Module, weights: nn.ParameterList, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        """Weights and results are rounded as the decoder's are."""
        dtype, device = self.kernels.dtype, weights[0].device
        tensors = {name: buffer.to(device) for name, buffer in part.named_buffers()}
        for (name, _), weight in zip(part.named_parameters(), weights, strict=True):
            tensors[name] = weight.to(dtype).to(self._operands)
        with _all_threads():
            return [x.to(dtype) for x in functional_call(part, tensors, args, kwargs)]

    def _remember(self, digest: str, states: list[Tensor]) -> None:
        room = CACHE_BYTES_PER_WEIGHT * sum(weight.numel() for weight in self.tower)
        room -= sum(x.nbytes for kept in (states, *self._recent.values()) for x in kept)
        while room < 0 and self._recent:
            room += sum(x.nbytes for x in self._recent.pop(next(iter(self._recent))))
        self._recent[digest] = states

    @property
    def _operands(self) -> torch.dtype:
        return torch.promote_types(self.kernels.operand_dtype, self.kernels.dtype)

    @cached_property
    def _processor(self) -> Any:
        return load_processor(self.folder, self.spec.processor_args).image_processor


@contextmanager
def _all_threads() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(before)
