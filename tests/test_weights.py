"""Weights on their way between hosts: as deltas, in buckets, and under a checksum."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlmesh.models.fp8 import inference_state_dict
from rlmesh.weights import buckets, deltas
from rlmesh.weights.flat_buffer import FlatIndex
from tests import tiny

CPU = torch.device("cpu")


def any_bits(size, seed=0):
    """Return random bf16 bit patterns as int16, NaNs, infinities and both zeros included."""
    rng = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**15), 2**15, (size,), dtype=torch.int16, generator=rng)


@given(st.integers(20, 3000), st.sampled_from([0, 0.002, 0.03, 0.5]))
def test_a_delta_restores_every_bit_in_three_bytes_a_change(size, share):
    old = any_bits(size)
    moved = any_bits(size, 1) + 0.5 < (share - 0.5) * 2**16
    new = old ^ (moved * -(2**15)).short()
    delta = deltas.encode(new.view(torch.bfloat16), old.view(torch.bfloat16))
    if delta.dtype == torch.uint8:
        assert len(delta) <= 3 * (int(moved.sum()) + size // 255 + 1)
        deltas.apply_(old.view(torch.bfloat16), delta)
        assert torch.equal(old, new)
    else:
        assert share == 0.5


def test_weights_that_all_changed_are_sent_as_they_are():
    new = torch.ones(100, dtype=torch.bfloat16)
    assert deltas.encode(new, -new) is new


def test_the_checksum_notices_any_bit_two_signs_and_a_swap():
    bits = any_bits(13)
    variants = [bits, bits[[4, 5, 6, 7, 0, 1, 2, 3, 8, 9, 10, 11, 12]]]
    flips = [([place], bit) for place in range(13) for bit in range(16)] + [([3, 7], 15)]
    for places, bit in flips:
        variants.append(bits.clone())
        variants[-1][places] ^= torch.tensor(1 << bit).short()
    assert len({deltas.checksum(v.view(torch.bfloat16)) for v in variants}) == len(variants)


def test_the_checksum_of_many_blocks_is_that_of_one(monkeypatch):
    buffer = any_bits(1001).view(torch.bfloat16)
    whole = deltas.checksum(buffer)
    monkeypatch.setattr(deltas, "_CPU_BLOCK", 64)
    assert deltas.checksum(buffer) == whole


def two_models(folder, fp8=False):
    return (inference_state_dict(tiny.decoder(folder, fp8=fp8)) for _ in range(2))


def size_of(weights):
    return sum(piece.tensor.numel() for piece in weights.values())


def are_equal(one, other):
    return all(torch.equal(one[name].tensor.float(), other[name].tensor.float()) for name in one)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("limit", [10, 5000, 10**9])
def test_buckets_of_any_size_carry_every_weight_once(model_folder, monkeypatch, limit, fp8):
    source, target = two_models(model_folder("granite-moe"), fp8)
    for piece in target.values():
        piece.tensor.zero_()
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 2 * limit)
    indexes = FlatIndex.of(source).split(limit, source)
    for index in indexes:
        assert index.size <= limit or [len(rows) for rows, _ in index.entries.values()] == [1]
    packed = buckets.pack(indexes, source, None, CPU)
    assert sum(buckets.unpack(*bucket, target, CPU) for bucket in packed) == size_of(source)
    assert are_equal(source, target)


def test_deltas_share_a_bucket_and_apply_only_to_their_base(model_folder):
    new, old = two_models(model_folder("granite-moe"))
    for piece in new.values():
        piece.tensor.view(-1)[0] += 1
    indexes = FlatIndex.of(new).split(5000, new)
    [(bucket, chunks)] = buckets.pack(indexes, new, old, CPU)
    assert len(chunks) == len(indexes) > 1
    assert len(bucket) < size_of(new) / 20
    assert buckets.unpack(bucket, chunks, old, CPU) == size_of(new)
    assert are_equal(new, old)
    next(iter(old.values())).tensor.view(-1)[1] += 1
    assert buckets.unpack(bucket, chunks, old, CPU) < size_of(new)
