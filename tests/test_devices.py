"""Other accelerators, the doctor, and training that is not exact."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import rlmesh
from rlmesh import doctor
from rlmesh.configs import qwen3_4b_async_npu
from rlmesh.kernels import xformers
from rlmesh.kernels.registry import KERNELS, get_kernels
from rlmesh.models.batch_invariance import check_batch_invariance, require_exactness
from rlmesh.models.families import all_kernel_checks
from rlmesh.run.plan import make_plan
from rlmesh.types import Sampling
from scripts.random_models import SHAPES, save_tokenizer
from scripts.small_run import shrunk
from tests import tiny
from tests.test_kernels import (
    DEVICE,
    TRITON,
    assert_forms_agree,
    branching_metadata,
    randn,
    split_k_at_few_rows,
)

PORTABLE = KERNELS["torch-fp32"]


def test_only_the_kernels_call_cuda():
    package = Path(rlmesh.__file__).parent
    calls = re.compile(r"torch\.cuda|cuda\.bindings|\.is_cuda|\.cuda\(|\"nccl\"")
    folders = {f.parent.name for f in package.rglob("*.py") if calls.search(f.read_text())}
    assert folders == {"kernels"}


def off_in_a_small_batch(operation):
    def wrong(x, *args):
        out = operation(x, *args)
        scale = 1.01 if len(x) < 100 else 1
        return tuple(part * scale for part in out) if isinstance(out, tuple) else out * scale

    return wrong


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("attention", "attention"),
        ("add_rms_norm", "norm"),
        ("rope", "rope"),
        ("swiglu", "activation"),
        ("block_sums", "log-softmax"),
        ("gated_delta_net", "delta rule"),
    ],
)
def test_the_checks_find_the_one_operation_that_depends_on_its_batch(field, name):
    kernels = replace(PORTABLE, **{field: off_in_a_small_batch(getattr(PORTABLE, field))})
    block_checks = all_kernel_checks() if name == "delta rule" else None
    found = check_batch_invariance(kernels, [], tiny.CPU, block_checks=block_checks)
    assert [name for name, fault in found.items() if fault] == [name]


@pytest.mark.skipif("GenuineIntel" not in Path("/proc/cpuinfo").read_text(), reason="not Intel's")
@pytest.mark.parametrize("name", ["torch-fp32", "torch-fp64"])
def test_intels_processors_keep_the_bits_of_long_sums(name):
    found = check_batch_invariance(
        KERNELS[name], [(256, 512), (4096, 1024), (1024, 3072)], tiny.CPU
    )
    assert not any(found.values())


def test_the_doctor_says_whether_exact_mode_holds(model_folder, capsys, monkeypatch):
    flags = ["--device", "cpu", "--kernels", "torch-fp32", "--model", str(model_folder())]
    assert doctor.main(flags) == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("vllm", "1 x CPU", "TorchStore", "Exact mode holds"))
    monkeypatch.setitem(
        KERNELS, "torch-fp32", replace(PORTABLE, matmul=split_k_at_few_rows, swiglu=None)
    )
    assert doctor.main(flags) == 1
    said = capsys.readouterr().out
    assert re.search(r"matmul +its bits depend.*activation +it fails.*does not hold", said, re.S)
    assert doctor.main(["--device", "npu"]) == 2


def test_where_it_does_not_hold_a_run_goes_on_only_without_exact(capsys):
    found = check_batch_invariance(
        replace(PORTABLE, matmul=split_k_at_few_rows), [(64, 96)], tiny.CPU
    )
    with pytest.raises(rlmesh.ConfigError, match=r"on the card \(matmul: its bits.*exact=False"):
        require_exactness(found, "card", exact=True)
    require_exactness(found, "card", exact=False)
    assert "exact mode does not hold" in "".join(capsys.readouterr())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "torch-bf16"])
def test_the_operations_keep_their_bits_on_this_card(name):
    assert doctor.main(["--kernels", name]) == 0


def test_the_ascend_config_is_planned_for_the_portable_kernels(tmp_path):
    config = qwen3_4b_async_npu()
    transformers.AutoConfig.for_model(**SHAPES[config.model]).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    config.model = tmp_path
    config.chat.template_args = {}
    placement = make_plan(config, dry_run=True).placement
    assert (placement.hardware.device, placement.kernels) == ("npu", "torch-bf16")
    assert placement.devices_of(placement.roles[0]) == "NPU 0, NPU 1"
    for changes, message in [
        ({"precision": "fp8"}, "has no FP8"),
        ({"kernels": "triton"}, "needs one of NVIDIA's"),
        ({"trainer": replace(config.trainer, dp=8)}, "each need a device of their own"),
    ]:
        with pytest.raises(rlmesh.ConfigError, match=message):
            make_plan(replace(config, **changes), dry_run=True)


def test_xformers_sets_exact_to_false_and_needs_a_card(model_folder):
    config = shrunk(rlmesh.Config(model="", task=None, attention="xformers"), model_folder())
    config.cluster.gpu = "H100"
    plan = make_plan(config, dry_run=True)
    assert (config.exact, plan.config.exact) == (True, False)
    used = {role.kind: plan.placement.attention_of(role) for role in plan.placement.roles}
    assert used == {"trainer": "xformers", "generator": "varlen", "reference": "xformers"}
    with pytest.raises(rlmesh.ConfigError, match="attention='xformers' needs one of NVIDIA's"):
        make_plan(replace(config, device="cpu"), dry_run=True)


def test_the_mask_for_xformers_shows_each_token_exactly_its_own_past():
    metadata = branching_metadata(1, 16)
    key_rows, mask = xformers.XformersMetadata.of(metadata)
    visible = mask.materialize((153, len(key_rows)), device=DEVICE).isfinite().int()
    seen = visible.new_zeros(153, 153).index_add_(1, key_rows, visible)
    rows = torch.arange(153, device=DEVICE)
    assert torch.equal(
        seen, ((rows[:, None] >= rows) & (rows[:, None] < metadata.readers_end)).int()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 40])
def test_xformers_matches_varlen_to_rounding(window):
    def attend(kernels, *qkv):
        kernels = get_kernels("triton", "xformers") if kernels is TRITON else kernels
        return kernels.attention(
            *qkv, kernels.prepare_attention(branching_metadata(2, kernels.tile_rows)), 0.1, window
        )

    assert_forms_agree(attend, randn(153, 4, 128), randn(153, 2, 128), randn(153, 2, 128))


@pytest.mark.parametrize(
    ("gap", "weight"), [(0.0, 1.0), (0.5, np.exp(0.5)), (-1.0, np.exp(-1)), (3.0, 5.0)]
)
def test_a_gap_weights_the_gradient_by_its_ratio_up_to_five(model_folder, gap, weight):
    folder = model_folder()
    requests = tiny.group(tiny.random_tokens(9), 3, 4)
    batch = tiny.trajectories(requests, tiny.generator(tiny.decoder(folder)).generate(requests))
    inexact = [replace(t, logprobs=t.logprobs - gap, is_off_policy=True) for t in batch]
    exact, corrected = (
        tiny.backward(tiny.trainer(folder), b, None, Sampling()) for b in (batch, inexact)
    )
    assert corrected.norm / exact.norm == pytest.approx(weight, rel=0.01)
    assert corrected.clipped == 0
