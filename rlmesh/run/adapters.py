"""Decide which LoRA adapters a run trains: those that its settings name, or its folder has."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rlmesh.config.schema import TrainerConfig
from rlmesh.errors import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.linear import Linear
from rlmesh.models.lora import AdapterSite, by_module, default_ranks, named_sites
from rlmesh.models.spec import AdapterFolder, ModelSpec

_OR_MERGE = "or set trainer.lora_rank=0 to train all of the merged weights"


def with_lora(spec: ModelSpec, trainer: TrainerConfig, seed: int) -> ModelSpec:
    """Return the spec with the adapters that are trained, if any, or raise ConfigError."""
    rank = trainer.lora_rank
    if not rank:
        return spec
    sites = Decoder(spec, KERNELS["torch-fp32"]).adapter_sites()
    scale = trainer.lora_alpha / rank if trainer.lora_alpha else 1.0
    default = default_ranks(sites, rank)
    ranks = {site.name: rank for site in named_sites(sites, trainer.lora_targets)} or default
    folder = spec.adapter_folder
    if folder is not None:
        _check_trainable(folder, sites)
        _check_settings(folder, trainer, set(ranks))
        scale = folder.adapters[0].scale
        ranks = {adapter.site: adapter.rank for adapter in folder.adapters}
    targets = None if ranks == default else tuple(sorted(ranks.items()))
    return replace(spec, lora_rank=rank, lora_scale=scale, lora_targets=targets, lora_seed=seed)


def _check_trainable(folder: AdapterFolder, sites: Sequence[AdapterSite]) -> None:
    """Raise ConfigError unless the adapters have one scale, and one rank in each fused matmul."""
    scales = [adapter.scale for adapter in folder.adapters]
    if not math.isclose(min(scales), max(scales)):
        raise ConfigError(
            f"the rank_pattern or alpha_pattern of {folder.path} gives its adapters different "
            f"scales, which LoRA does not support; use another adapter, {_OR_MERGE}"
        )
    ranks = {adapter.site: adapter.rank for adapter in folder.adapters}
    for module, fused in by_module(site for site in sites if site.name in ranks).items():
        if isinstance(module, Linear) and len({ranks[site.name] for site in fused}) > 1:
            names = " and ".join(site.short_name for site in fused)
            raise ConfigError(
                f"the rank_pattern of {folder.path} gives {names} different ranks, which LoRA "
                f"does not support; use another adapter, {_OR_MERGE}"
            )


def _check_settings(folder: AdapterFolder, trainer: TrainerConfig, named: set[str]) -> None:
    """Raise ConfigError for a setting that differs from what the folder has."""
    if trainer.lora_rank != folder.rank:
        raise ConfigError(
            f"trainer.lora_rank={trainer.lora_rank}, and the adapters in {folder.path} have rank "
            f"{folder.rank}; use that to train them further, {_OR_MERGE}"
        )
    alpha = folder.adapters[0].scale * folder.rank
    if trainer.lora_alpha and not math.isclose(trainer.lora_alpha, alpha):
        raise ConfigError(
            f"trainer.lora_alpha={trainer.lora_alpha:g}, and the adapters in {folder.path} are "
            f"scaled as by {alpha:g}; leave it out"
        )
    differing = named ^ {adapter.site for adapter in folder.adapters}
    if trainer.lora_targets and differing:
        raise ConfigError(
            f"trainer.lora_targets and the adapters in {folder.path} differ, as in "
            f"{min(differing)}; leave it out"
        )
