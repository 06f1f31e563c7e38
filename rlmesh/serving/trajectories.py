"""Check a caller's samples and advantages, and make of them what the trainer takes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlmesh.errors import ConfigError
from rlmesh.samples import Sample
from rlmesh.types import BatchSize, Trajectory


def checked_samples(samples: Any, num_token_ids: int, max_context: int) -> list[Sample]:
    """Return them as a list, or raise ConfigError for one that the model cannot take."""
    if not isinstance(samples, Iterable):
        raise ConfigError(f"samples must be a list of rlmesh.Sample, not {type(samples).__name__}")
    listed = list(samples)
    for index, sample in enumerate(listed):
        if not isinstance(sample, Sample):
            raise ConfigError(
                f"samples[{index}] is a {type(sample).__name__}, not an rlmesh.Sample"
            )
        check_tokens(sample.tokens, f"samples[{index}]", num_token_ids)
        if len(sample.tokens) > max_context:
            raise ConfigError(
                f"samples[{index}] has {len(sample.tokens)} tokens, and "
                f"rollout.max_context={max_context}"
            )
        if not np.isnan(sample.logprobs[0]):
            raise ConfigError(f"the first logprob of samples[{index}] must be NaN")
    return listed


def check_tokens(tokens: np.ndarray, name: str, num_token_ids: int) -> None:
    for token in (tokens.min(), tokens.max()):
        if not 0 <= token < num_token_ids:
            raise ConfigError(
                f"{name} has the token id {token}, and the tokenizer's are 0 to {num_token_ids - 1}"
            )


def training_inputs(
    given: dict[str, Any], samples: Sequence[Sample], batch: Sequence[Sample]
) -> dict[str, Sequence[Any]]:
    """Check the arguments of a `forward_backward`, and align those in `given` with the samples.

    `given` has the arguments by name, and any that is None is left out.
    """
    for some in (samples, batch):
        if not any(sample.mask.any() for sample in some):
            raise ConfigError("forward_backward needs a sample with a token to train on")
    inputs: dict[str, Sequence[Any]] = {
        name: _per_sample(values, samples, name)
        for name, values in given.items()
        if values is not None
    }
    if "advantages" in inputs:
        _check_advantages(inputs["advantages"], samples)
    return inputs


def _per_sample(values: Any, samples: Sequence[Sample], name: str) -> list[float | np.ndarray]:
    """Return a number for each sample, or an array that is as long as its tokens.

    An array may also be given for the trained tokens alone.
    """
    try:
        listed = list(values)
    except TypeError:
        raise ConfigError(
            f"{name} must have an entry for each sample, not {values!r:.60}"
        ) from None
    if len(listed) != len(samples):
        raise ConfigError(f"there are {len(samples)} samples and {len(listed)} {name}")
    pairs = enumerate(zip(listed, samples, strict=True))
    return [_aligned(value, sample, f"{name}[{n}]") for n, (value, sample) in pairs]


def _check_advantages(advantages: Sequence[float | np.ndarray], samples: Sequence[Sample]) -> None:
    for index, (advantage, sample) in enumerate(zip(advantages, samples, strict=True)):
        trained = advantage[sample.mask] if isinstance(advantage, np.ndarray) else advantage
        if not np.isfinite(trained).all():
            raise ConfigError(
                f"advantages[{index}] must be finite at the tokens that are trained on"
            )


def at_sampled_tokens(values: np.ndarray, sample: Sample) -> np.ndarray:
    """Spread one value for each trained token over all tokens, with NaN at the others."""
    aligned = np.full(len(sample.tokens), np.nan, values.dtype)
    aligned[sample.mask] = values
    return aligned


def trajectory_of(sample: Sample, **training: Any) -> Trajectory:
    """Return the sample with the fields in `training`. No array is copied."""
    origin = sample.origin
    return Trajectory(
        sample.tokens,
        sample.logprobs,
        other_tokens=origin.other_tokens if origin else 0,
        is_sampled=sample.version is not None,
        images=origin.images if origin else (),
        **training,
    )


def batch_size(samples: Sequence[Sample], max_tokens: int) -> BatchSize:
    """Count the trained tokens and the episodes. An episode's sequences together count as one."""
    episodes = 0.0
    num_tokens = 0
    for sample in samples:
        if own := np.count_nonzero(sample.mask):
            episodes += own / (own + (sample.origin.other_tokens if sample.origin else 0))
            num_tokens += int(own)
    return BatchSize(max(round(episodes), 1), num_tokens, max_tokens)


def _aligned(value: Any, sample: Sample, name: str) -> float | np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must be a number or an array of numbers, not {value!r:.60}")
    if array.ndim == 0:
        return float(array)
    mask = sample.mask
    if array.shape == (np.count_nonzero(mask),):
        array = at_sampled_tokens(array.astype(np.result_type(array, np.float32)), sample)
    if array.shape != mask.shape:
        raise ConfigError(
            f"{name} has the shape {array.shape}, and its sample has {len(mask)} tokens, "
            f"{np.count_nonzero(mask)} of them trained"
        )
    return array
