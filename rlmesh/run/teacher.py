"""Open `reference.model`, the teacher, and check that it reads token ids as the student does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.hf.weights import fetch_weights
from rlmesh.models.spec import ModelSpec
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.kernel_choice import check_model
from rlmesh.rollout.images import ImageLoader

# Between them, these meet a processor's least size, its tiling and its most pixels.
_PROBE_SIZES = ((28, 28), (640, 480), (1500, 2500))


def open_teacher(
    config: Config, tokenizer: Any, student: ModelSpec, hardware: Hardware
) -> ModelSpec | None:
    """Return the spec of `reference.model`, if that is set. This reads no weights.

    `tokenizer` is the student's. The teacher's softmax is over the ids that the student can sample.
    """
    if config.reference.model is None:
        return None
    with _naming_the_teacher(config):
        own_tokenizer, spec = open_model(config.reference.model)
        _check_same_tokens(own_tokenizer, tokenizer)
        if spec.vocab_size < student.num_token_ids:
            raise ConfigError(
                f"it has embeddings for {spec.vocab_size} tokens, and the model samples from "
                f"{student.num_token_ids}"
            )
        if spec.vision is not None and student.vision is None:
            spec = spec.text_side(str(config.reference.model))
        if spec.vision is not None:
            vision = replace(spec.vision, processor_args=config.images.processor_args)
            spec = replace(spec, vision=vision)
        precision = config.reference.precision or config.precision
        spec = replace(spec, num_token_ids=student.num_token_ids, fp8=precision == "fp8")
        check_model(config, spec, hardware)
    return spec


def check_images(config: Config, teacher: ModelSpec, student_images: ImageLoader) -> None:
    """Raise ConfigError unless the teacher's processor gives an image the student's tokens."""
    with _naming_the_teacher(config):
        if teacher.vision is None:
            raise ConfigError("it takes only text, and the rows have images")
        own_images = ImageLoader(teacher.folder, config.images)
        for width, height in _PROBE_SIZES:
            own = own_images.tokens_and_grid((width, height))
            students = student_images.tokens_and_grid((width, height))
            if own != students:
                raise ConfigError(
                    f"its processor writes an image of {width} x {height} pixels as other tokens "
                    f"than the model's does ({len(own[0])} and {len(students[0])} of them); choose "
                    "a teacher with the same processor, or set the size in images.processor_args"
                )


def fetch_teacher(config: Config, teacher: ModelSpec) -> ModelSpec:
    """Download and check the teacher's weights, and return its spec with their fingerprint."""
    assert config.reference.model is not None
    with _naming_the_teacher(config):
        return fetch_weights(teacher, config.reference.model)


def _check_same_tokens(teacher: Any, student: Any) -> None:
    """Raise ConfigError unless every id stands for the same token in both tokenizers."""
    own = {id_: token for token, id_ in teacher.get_vocab().items()}
    students = {id_: token for token, id_ in student.get_vocab().items()}
    differing = {id_ for id_, _ in own.items() ^ students.items()}
    # For some families, transformers appends an unknown token to a tokenizer that has none.
    differing -= {teacher.unk_token_id, student.unk_token_id} - (own.keys() & students.keys())
    if differing:
        id_ = min(differing)
        own_token, students_token = (
            repr(tokens[id_]) if id_ in tokens else "no token" for tokens in (own, students)
        )
        raise ConfigError(
            f"its tokenizer differs from the model's in {len(differing)} of the ids: {id_} is "
            f"{own_token} to it, and {students_token} to the model. It scores the ids that the "
            "model samples, so choose one with the same tokenizer"
        )


@contextmanager
def _naming_the_teacher(config: Config) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"reference.model={str(config.reference.model)!r}: {error}") from None
