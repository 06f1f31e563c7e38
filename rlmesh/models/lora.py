"""The matrices that can have a LoRA adapter, which of them a name means, and merging."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from rlmesh.errors import ConfigError
from rlmesh.models.layers.block import Block
from rlmesh.models.layers.experts import Experts
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location, stored_name
from rlmesh.models.layers.moe import MixtureOfExperts
from rlmesh.models.spec import ModelSpec

ALL_LINEAR = "all-linear"

# "default" is a projection that has an adapter unless targets are named.
_Kind = Literal["default", "linear", "router", "experts"]


class Part(NamedTuple):
    """Where a tensor of the state dict lies in an adapter's product B @ A."""

    expert: int | None  # if the tensor is one expert's
    first_row: int


@dataclass
class AdapterSite:
    """A matrix that can have one adapter, or the experts' matrices, which have one each."""

    name: str  # after the spec's prefix, as in "layers.0.self_attn.q_proj"
    module_name: str  # the whole name of its module, or of the experts' parameter, in transformers
    kind: _Kind
    module: Linear | Experts  # which may hold further sites
    shape: list[int]  # unsharded: [outputs, inputs], or [experts, outputs, inputs]
    parts: dict[str, Part] = field(default_factory=dict)  # by their names in the state dict

    @property
    def short_name(self) -> str:
        """The end of `module_name` that means this matrix in every layer."""
        return ".".join(self.module_name.split(".")[-2 if self.kind == "experts" else -1 :])

    def is_named(self, target: str) -> bool:
        """Tell whether `target` is its name or an end of that, which is how PEFT matches."""
        if target == ALL_LINEAR:
            return self.kind != "router"
        return _ends_with(self.module_name, target)

    def halves(self) -> list[str]:
        """Return the names that the two halves of the experts' gate_up_proj have in a folder."""
        if self.short_name != "experts.gate_up_proj":
            return []
        return [self.module_name.removesuffix("gate_up_proj") + n for n in ("gate_proj", "up_proj")]


class Adapter(NamedTuple):
    """A whole adapter. That of experts has them in a first dimension."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class Merger:
    """Adds adapters to the weights of a state dict, with the same bits on any sharding."""

    def __init__(self, sites: Iterable[AdapterSite], adapters: Mapping[str, Adapter]) -> None:
        """`adapters` are by the names of their sites."""
        self._by_tensor = {
            name: (adapters[site.name], part)
            for site in sites
            if site.name in adapters
            for name, part in site.parts.items()
        }

    def merged(self, name: str, rows: range, weight: Tensor) -> Tensor:
        """Return `weight`, which is these rows of the named tensor, plus any scale * B @ A."""
        if name not in self._by_tensor:
            return weight
        (a, b, scale), part = self._by_tensor[name]
        if weight.dim() == 3:  # each row is an expert
            pairs = zip(rows, weight, strict=True)
            return torch.stack([_merged(w, a[expert], b[expert], scale) for expert, w in pairs])
        if part.expert is not None:
            a = a[part.expert]
            b = b[part.expert]
        return _merged(weight, a, b.narrow(0, part.first_row + rows.start, len(rows)), scale)


def find_sites(
    spec: ModelSpec, modules: Sequence[nn.Module], locations: Iterable[Location]
) -> list[AdapterSite]:
    """Return the sites in a decoder's modules. Those of one module are in its own order."""
    kinds: dict[nn.Module, _Kind] = {}
    for module in modules:
        if isinstance(module, Block):
            kinds |= dict.fromkeys(module.projections(), "default")
        if isinstance(module, MixtureOfExperts):
            kinds[module.router] = "router"
    by_parameter: dict[Tensor, list[Location]] = {}
    for location in locations:
        by_parameter.setdefault(location.parameter, []).append(location)

    sites = []
    for module in modules:
        if isinstance(module, Linear):
            kind = kinds.get(module, "linear")
            sites += _linear_sites(spec, module, kind, by_parameter[module.weight])
        elif isinstance(module, Experts):
            sites += _expert_sites(spec, module, by_parameter)
    return sites


def by_module(sites: Iterable[AdapterSite]) -> dict[Linear | Experts, list[AdapterSite]]:
    """Group the sites by the module that holds them."""
    groups: dict[Linear | Experts, list[AdapterSite]] = {}
    for site in sites:
        groups.setdefault(site.module, []).append(site)
    return groups


def default_ranks(sites: Iterable[AdapterSite], rank: int) -> dict[str, int]:
    """Return the adapters' ranks, by their sites' names, where no targets are named."""
    return {site.name: rank for site in sites if site.kind == "default"}


def named_sites(sites: Sequence[AdapterSite], targets: Sequence[str]) -> list[AdapterSite]:
    """Return the sites that `trainer.lora_targets` names, or raise ConfigError."""
    for target in targets:
        is_half = any(_ends_with(half, target) for site in sites for half in site.halves())
        if not is_half and not any(site.is_named(target) for site in sites):
            known = ", ".join(dict.fromkeys(site.short_name for site in sites))
            raise ConfigError(
                f"trainer.lora_targets has {target!r}, and nothing of that name can have an "
                f"adapter; use {ALL_LINEAR}, or some of {known}"
            )
    named = []
    for site in sites:
        halves = [any(_ends_with(half, target) for target in targets) for half in site.halves()]
        if any(map(site.is_named, targets)) or (halves and all(halves)):
            named.append(site)
        elif any(halves):
            raise ConfigError(
                "trainer.lora_targets has only one of the experts' gate_proj and up_proj, which "
                "share an adapter; name both or neither"
            )
    return named


def _ends_with(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """All three are rounded to bf16, as in a forward pass. In fp64 no order of summation shows."""
    weight, a, b = (x.to("cpu", torch.bfloat16).double() for x in (weight, a, b))
    return weight.addmm_(b, a, alpha=scale).bfloat16()


def _linear_sites(
    spec: ModelSpec, linear: Linear, kind: _Kind, locations: Sequence[Location]
) -> list[AdapterSite]:
    sites: dict[str, AdapterSite] = {}
    for location in locations:
        full_name = stored_name(location.name).removesuffix(".weight")
        if full_name not in sites:
            # A folder has Granite's router under "router.layer", and transformers has no "layer".
            module_name = spec.module_name(full_name).removesuffix(".layer")
            name = full_name.removeprefix(f"{spec.prefix}.")
            shape = [0, linear.weight.shape[1]]
            sites[full_name] = AdapterSite(name, module_name, kind, linear, shape)
        site = sites[full_name]
        site.parts[location.name] = Part(None, site.shape[0])
        site.shape[0] += location.shard.total
    return list(sites.values())


def _expert_sites(
    spec: ModelSpec, experts: Experts, by_parameter: Mapping[Tensor, Sequence[Location]]
) -> list[AdapterSite]:
    block = by_parameter[experts.gate_up_proj][0].name.removesuffix(next(experts.locations()).name)
    sites = []
    for weight_name in experts.weight_shards:
        weight = experts.get_parameter(weight_name)
        full_name = f"{block}experts.{weight_name}"
        name = full_name.removeprefix(f"{spec.prefix}.")
        shape = [experts.shard.total, *weight.shape[1:]]
        site = AdapterSite(name, spec.module_name(full_name), "experts", experts, shape)
        for location in by_parameter[weight]:
            site.parts[location.name] = Part(None, 0)
            if location.inner is not None:
                expert = experts.shard.start + location.row
                site.parts[location.name] = Part(expert, location.inner.start or 0)
        sites.append(site)
    return sites
