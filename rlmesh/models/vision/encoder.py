"""Encode images into the decoder's embedding space.

Each image is encoded alone and whole, by every rank that needs any part of it. So every role calls
the libraries with the same shapes, and gets the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from rlmesh.kernels.devices import to_device
from rlmesh.kernels.registry import Kernels
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.images import open_image, to_rgb
from rlmesh.models.vision.inputs import ImageSlice
from rlmesh.models.vision.towers import load_modules, load_processor
from rlmesh.types import Image

# On a CPU the number of threads decides some bits, so images are always encoded with the number
# that the process had at import, before its rank took a share of the cores.
_NUM_THREADS = torch.get_num_threads()
CACHE_BYTES_PER_WEIGHT = 4  # the encoder cache's size, for each element of the tower's weights


class VisionEncoder(nn.Module):
    """The vision tower and the projector, whose weights every TP rank has whole.

    This module owns the weights, and runs transformers' modules on them with `functional_call`.
    """

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        super().__init__()
        assert spec.vision is not None
        self.folder = spec.folder
        self.spec = spec.vision
        self.dtype = kernels.dtype
        self.operand_dtype = torch.promote_types(kernels.operand_dtype, kernels.dtype)
        self.hf_modules = load_modules(spec.folder)
        self.tower = _empty_parameters(self.hf_modules.tower)
        self.projector = _empty_parameters(self.hf_modules.projector)
        for name, weight in self.named_weights():
            if self.spec.is_frozen(name):
                weight.requires_grad_(False)
                weight.data = weight.data.to(self.dtype)
        # The tower's outputs by image digest, the least recently used first.
        self._cache: dict[str, list[Tensor]] = {}

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights under their names in the model's folder."""
        for module, weights in zip(self.hf_modules, (self.tower, self.projector), strict=True):
            for (name, _), weight in zip(module.named_parameters(), weights, strict=True):
                yield f"model.{name}", weight

    def layer_norm_names(self) -> set[str]:
        """Return the names, in the model's folder, of the modules that are a `LayerNorm`."""
        modules = (pair for root in self.hf_modules for pair in root.named_modules(prefix="model"))
        return {name for name, module in modules if isinstance(module, nn.LayerNorm)}

    def invalidate_cache(self) -> None:
        """Drop cached outputs if the tower is trained. Call this after overwriting the weights."""
        if self.spec.trains == "all":
            self._cache.clear()

    def forward(
        self, embeddings: Tensor, slices: Sequence[ImageSlice]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Replace the image tokens' rows of `embeddings` [T, D] with the images' features.

        Returns the new embeddings, the indices of those rows, and the DeepStack features, which
        are added to those rows after each of the decoder's first layers.
        """
        rows = np.concatenate([np.arange(0), *(part.rows for part in slices)])
        image_rows = to_device(rows, embeddings.device)
        if not slices:
            # FSDP and the optimizer need a gradient for each weight from each pass.
            trained = [p for p in self.parameters() if p.requires_grad and torch.is_grad_enabled()]
            return embeddings + 0 * sum(p.flatten()[0] for p in trained), image_rows, []

        images = {part.image.digest: part.image for part in slices}
        features = {digest: self._features(image) for digest, image in images.items()}
        sliced_features = []
        for part in slices:
            wanted = slice(part.first_feature, part.first_feature + len(part.rows))
            sliced_features.append([level[wanted] for level in features[part.image.digest]])
        levels = [torch.cat(level) for level in zip(*sliced_features, strict=True)]
        return embeddings.index_copy(0, image_rows, levels[0]), image_rows, levels[1:]

    def _features(self, image: Image) -> list[Tensor]:
        """Return an image's embeddings and then its DeepStack features, each fp32 [tokens, D]."""
        if not self.tower[0].requires_grad:
            states = self._cache.pop(image.digest, None) or self._encode(image)
            self._add_to_cache(image.digest, states)
        else:
            states = self._encode(image)
        states = [state.to(self.operand_dtype) for state in states]
        return [x.float() for x in self._call(self.hf_modules.projector, self.projector, *states)]

    def _encode(self, image: Image) -> list[Tensor]:
        """Run the image processor and the tower."""
        device = self.tower[0].device
        inputs = self._processor(images=[to_rgb(open_image(image.data))], return_tensors="pt")
        inputs = {name: x.to(device) for name, x in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.operand_dtype)
        return self._call(self.hf_modules.tower, self.tower, **inputs)

    def _call(
        self, module: nn.Module, weights: nn.ParameterList, *states: Tensor, **kwargs: Any
    ) -> list[Tensor]:
        """Run `module` on `weights`. Weights and results are rounded to the decoder's dtype."""
        device = weights[0].device
        names = [name for name, _ in module.named_parameters()]

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            tensors = {name: buffer.to(device) for name, buffer in module.named_buffers()}
            for name, weight in zip(names, inputs, strict=False):
                tensors[name] = weight.to(self.dtype).to(self.operand_dtype)
            args = (list(inputs[len(names) :]),) if states else ()
            outputs = functional_call(module, tensors, args, kwargs)
            return tuple(x.to(self.dtype) for x in outputs)

        return list(_Repeatable.apply(run, *weights, *states))

    def _add_to_cache(self, digest: str, states: list[Tensor]) -> None:
        """Cache an image's tower outputs, after evicting the oldest entries to make room."""
        free_bytes = CACHE_BYTES_PER_WEIGHT * sum(weight.numel() for weight in self.tower)
        free_bytes -= sum(x.nbytes for entry in (states, *self._cache.values()) for x in entry)
        while free_bytes < 0 and self._cache:
            oldest = next(iter(self._cache))
            free_bytes += sum(x.nbytes for x in self._cache.pop(oldest))
        self._cache[digest] = states

    @cached_property
    def _processor(self) -> Any:
        return load_processor(self.folder, self.spec.processor_args).image_processor


class _Repeatable(torch.autograd.Function):
    """Runs both passes of a function on `_NUM_THREADS`, and the backward one without atomics.

    The backward pass runs it again, so that only one image's activations exist at a time.
    """

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        with _all_threads():
            return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        inputs = [x.detach().requires_grad_(is_needed) for x, is_needed in pairs]
        with _all_threads(), _deterministic(), torch.enable_grad():
            torch.autograd.backward(ctx.function(*inputs), d_outputs)
        return None, *(x.grad for x in inputs)


def _empty_parameters(module: nn.Module) -> nn.ParameterList:
    return nn.ParameterList(torch.empty(parameter.shape) for parameter in module.parameters())


@contextmanager
def _all_threads() -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(_NUM_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def _deterministic() -> Iterator[None]:
    """On a GPU, the gradients of torch's attention and convolutions otherwise vary by timing."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")  # with "warn", attention would stay as it is
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
