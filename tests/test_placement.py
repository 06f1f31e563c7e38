import json
from dataclasses import replace

import pytest
import transformers

import rlmesh
from rlmesh.config.registry import registered
from rlmesh.config.schema import ClusterConfig, TrainerConfig
from rlmesh.configs.qwen3 import on_one_node
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.parallel_sizes import make_sharding
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.parallel.sharding import Ranks, Sharding
from rlmesh.placement import hardware, memory
from rlmesh.placement.hardware import GIB, Hardware
from rlmesh.placement.memory import MemoryEstimator
from rlmesh.placement.roles import DeviceSlot, assign_devices
from rlmesh.placement.sizing import check_fits
from rlmesh.run.plan import make_plan
from rlmesh.weights import store
from rlmesh.weights.flat_buffer import FlatIndex
from scripts.random_models import SHAPES, save_processor, save_tokenizer
from tests import tiny


def assigned(gpus, replicas=1, hosts=1, references=1, **sizes):
    devices = Hardware("cuda" if gpus else "cpu", "card", hosts, (GIB,) * (gpus or 1))
    shardings = {kind: Sharding(tp=size) for kind, size in sizes.items()}
    return assign_devices(shardings, {"generator": replicas, "reference": references}, devices)


def gpus_of(roles):
    return [[slot.gpu for slot in role.device_slots] for role in roles]


def test_roles_get_gpus_of_their_own_and_the_reference_is_the_first_to_share():
    sizes = {"trainer": 2, "generator": 2, "reference": 1}
    assert gpus_of(assigned(8, 2, **sizes)) == [[0, 1], [2, 3], [4, 5], [6]]
    assert gpus_of(assigned(8, 2, references=3, **sizes))[3:] == [[5], [6], [7]]
    assert gpus_of(assigned(8, trainer=3, generator=2)) == [[0, 1, 2], [4, 5]]
    assert gpus_of(assigned(4, **sizes)) == [[0, 1], [2, 3], [3]]
    assert gpus_of(assigned(3, **sizes)) == [[0, 1], [1, 2], [2]]
    assert gpus_of(assigned(1, **sizes)) == [[0, 0], [0, 0], [0]]


def test_a_group_uses_nccl_where_its_own_ranks_have_distinct_gpus():
    [trainer] = assigned(2, trainer=4)
    assert [trainer.backend("cuda", ranks) for ranks in ([0, 1], [2, 3], [0, 2], range(4))] == [
        "nccl",
        "nccl",
        "gloo",
        "gloo",
    ]
    assert assigned(0, trainer=2)[0].backend("cpu", [0, 1]) == "gloo"


def test_roles_fill_one_host_after_another():
    roles = assigned(2, hosts=2, trainer=3, generator=1)
    assert [role.device_slots for role in roles] == [((0, 0), (0, 1), (1, 0)), ((1, 1),)]
    assert [role.device_slots for role in assigned(0, hosts=2, trainer=2, generator=1)] == [
        ((0, None),) * 2,
        ((1, None),),
    ]


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        (
            "llama",
            (1, 3, None),
            r"trainer.tp=3 does not divide this model \(heads: 6, .*KV heads: 2\); use 1 or 2$",
        ),
        ("qwen3", (1, 2, 2), "trainer.ep=2, but the model has no experts"),
        ("qwen3-moe", (1, 4, 8), "8 experts and the trainer's 4 ranks; use 1, 2 or 4$"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(model_folder, name, sizes, message):
    with pytest.raises(rlmesh.ConfigError, match=message):
        make_sharding("trainer", tiny.spec_of(model_folder(name)), *sizes)


def test_experts_are_spread_as_widely_as_they_can_be_by_default(model_folder):
    assert make_sharding("trainer", tiny.spec_of(model_folder("qwen3-moe")), 3, 2, None).ep == 2


def test_between_hosts_a_generator_rank_is_sent_its_own_rows_and_no_others(model_folder):
    spec = tiny.spec_of(model_folder("qwen3-moe"))
    whole = sharded_state_dict(Decoder(spec, KERNELS["torch-fp32"]))
    shard = sharded_state_dict(
        Decoder(spec, KERNELS["torch-fp32"], Ranks.of(Sharding(1, 4, 4), 1, spec))
    )
    assert (
        FlatIndex.of(whole, shard).size
        == sum(p.tensor.numel() for p in shard.values())
        < FlatIndex.of(whole).size / 3
    )


@pytest.mark.parametrize(
    ("device", "sharding", "truncates", "trainer_mib", "reference_mib"),
    [
        ("cuda", Sharding(), True, 0, 0),
        ("cpu", Sharding(1, 2, 2), True, 0, 0),
        ("cuda", Sharding(1, 2, 2), True, 352 + 384, 352 + 384),  # one group does everything
        ("cuda", Sharding(1, 2, 1), False, 352 + 384, 352),
        ("cuda", Sharding(1, 2, 1), True, 352 + 384, 352 + 384),
        ("cuda", Sharding(4, 2, 8), False, 352 + (2 * 288 + 4 * 32) + 11 * 384, 352 + 7 * 384),
    ],
)
def test_the_plan_counts_nccls_buffers_for_each_group_that_a_role_uses(
    model_folder, monkeypatch, device, sharding, truncates, trainer_mib, reference_mib
):
    spec = tiny.spec_of(model_folder("qwen3-moe"))
    decoder = Decoder(spec, KERNELS["triton"], Ranks.of(sharding, 0, spec))
    estimator = MemoryEstimator(decoder, device, truncates)

    def estimates():
        return estimator.trainer_bytes(64, TrainerConfig(), 1), estimator.reference_bytes(64)

    trainer, reference = estimates()
    monkeypatch.setattr(memory, "nccl_bytes", lambda *_: 0)
    assert estimates() == (trainer - (trainer_mib << 20), reference - (reference_mib << 20))


def is_for_cards(name):
    return "qwen3" in name or "gpt_oss" in name


def without_weights(config, folder, **changes):
    """The config, with a folder that has its model's shape."""
    sizes = SHAPES[config.model.removesuffix("-Base")] | changes
    shape = transformers.AutoConfig.for_model(**sizes)
    shape.save_pretrained(folder)
    if "vision_config" in sizes:
        save_processor(folder, shape)
    else:
        save_tokenizer(folder)
    config.model = folder
    config.chat.template_args = {}
    return config


@pytest.fixture
def math_folder(tmp_path_factory, monkeypatch):
    """A row with the columns of DAPO-Math, and one with AIME's."""
    folder = tmp_path_factory.mktemp("math")
    rows = {
        "train": {"prompt": "What is 6 * 7?", "solution": "42", "data_source": "math_dapo"},
        "test": {"id": 1, "problem": "Find 5 * 5.", "solution": "Count to 5.", "answer": "025"},
    }
    for split, row in rows.items():
        (folder / f"{split}.jsonl").write_text(json.dumps(row))
    monkeypatch.setenv("DAPO_MATH_FOLDER", str(folder))


def test_dapos_recipe_asks_and_grades_each_set_by_its_own_columns(math_folder, tmp_path):
    config = without_weights(registered()["dapo_qwen3_8b"](), tmp_path)
    plan = make_plan(config, dry_run=True)
    firsts = [next(prompts[0].in_order()) for prompts in (plan.train, plan.held_out)]
    asked = [prompt.messages[0]["content"].partition("\n")[0] for prompt in firsts]
    assert asked == ["What is 6 * 7?", "Find 5 * 5."]
    assert [config.task.reward[0](f"\\boxed{{{n}}}", solution="42") for n in (42, 41)] == [1, 0]
    assert [config.task.eval_reward(f"\\boxed{{{n}}}", answer="025") for n in (25, 5)] == [1, 0]


@pytest.mark.parametrize("name", [name for name in registered() if is_for_cards(name)])
def test_every_shipped_config_fits_the_card_it_names(name, tmp_path, math_folder):
    config = without_weights(registered()[name](), tmp_path)
    placement = make_plan(config, dry_run=True).placement
    check_fits(placement)
    num_gpus = 4 if "async" in name else 2 if "_vl_" in name else 8
    assert len(placement.planned_bytes()) == num_gpus
    if name.endswith("_npu"):
        assert placement.hardware == Hardware("npu", "910B", 1, (60 * GIB,) * num_gpus)
    else:
        assert placement.hardware == Hardware("cuda", "H100", 1, (79 * GIB,) * num_gpus, True)
        assert "over nccl" in placement.describe()
    assert "gloo" not in placement.describe()
    step_tokens = 32 * 8 * (128 if "_vl_" in name else 1024)
    if name == "rl_grpo_qwen3_5_35b_a3b":  # both roles, and their NCCL buffers, share each GPU
        step_tokens = step_tokens * 3 // 4
    for role in placement.roles_of("generator"):
        cache_tokens = placement.for_role(role).limits.cache_tokens
        assert cache_tokens > step_tokens // config.generator.replicas
    if config.trainer.offload_optimizer:
        config.trainer.offload_optimizer = False
        with pytest.raises(rlmesh.ConfigError, match="does not fit"):
            check_fits(make_plan(config, dry_run=True).placement)


def test_a_reference_beside_one_generator_shrinks_no_others_cache(tmp_path):
    config = without_weights(registered()["rl_grpo_qwen3_4b"](), tmp_path)
    config.rollout.prompts = 1024  # more than any cache has room for

    def cache_tokens():
        placement = make_plan(config, dry_run=True).placement
        assert min(placement.spare_bytes().values()) >= 0
        roles = placement.roles_of("generator")
        return [placement.for_role(role).limits.cache_tokens for role in roles]

    alone, beside = cache_tokens()
    assert beside < alone
    config.reference.replicas = 2
    assert cache_tokens() == [beside, beside]
    config.algorithm.kl = 0
    assert cache_tokens() == [alone, alone]


def test_a_plan_warns_of_idle_hosts_and_of_tensor_parallelism_between_hosts(tmp_path, caplog):
    config = without_weights(registered()["rl_grpo_qwen3_4b"](), tmp_path)

    def warnings(**cluster):
        caplog.clear()
        config.cluster = replace(config.cluster, **cluster)
        make_plan(config, dry_run=True)
        return "\n".join(caplog.messages)

    assert "host" not in warnings()
    assert "1 of the 3 hosts have no role" in warnings(launcher="slurm", hosts=3)
    assert "group of generator0 spans hosts" in warnings(hosts=8, gpus_per_host=1)
    config.reference.replicas, config.algorithm.kl = 2, 0
    assert "reference.replicas has no effect" in warnings()


def layout_of(placement):
    """The trainer's sizes, the number of generators, and how many devices are shared."""
    check_fits(placement)
    slots = [slot for role in placement.roles for slot in role.device_slots]
    trainer = placement.roles[0].sharding
    return trainer, len(placement.roles_of("generator")), len(slots) - len(set(slots))


def test_a_run_takes_a_spare_and_then_shrinks_its_roles_alike(tmp_path):
    config = without_weights(on_one_node("Qwen/Qwen3-8B"), tmp_path)
    config.cluster = replace(config.cluster, launcher="slurm", hosts=5)
    config.algorithm.kl = 0
    config.trainer.dp, config.trainer.tp, config.generator.replicas = 8, 2, 8
    config.generator.tp = 2
    planner = make_plan(config, dry_run=True).planner
    assert [layout_of(planner.place(8, hosts, [])) for hosts in (5, 4, 3, 2)] == [
        (Sharding(dp, 2), dp, 0) for dp in (8, 8, 6, 4)
    ]

    lost = [DeviceSlot(0, 3), DeviceSlot(2, 0)]
    placement = planner.place(8, 4, lost)
    assert layout_of(placement) == (Sharding(7, 2), 7, 0)
    assert not placement.planned_bytes().keys() & set(lost)
    assert not any(role.tp_spans_hosts for role in placement.roles)
    assert placement.trainer.microbatch_tokens == 16384


def test_a_run_that_is_short_of_memory_gives_it_to_the_trainer_until_nothing_fits(tmp_path):
    config = without_weights(registered()["rl_grpo_qwen3_30b_a3b"](), tmp_path)
    config.cluster = replace(config.cluster, launcher="slurm", hosts=3)
    config.algorithm.kl = 0
    config.trainer = replace(config.trainer, dp=16, tp=1, ep=16, offload_optimizer=False)
    config.generator = replace(config.generator, tp=2, ep=2, replicas=4)
    planner = make_plan(config, dry_run=True).planner
    placement = planner.place(16, 1, [])
    assert layout_of(placement) == (Sharding(6, 1, 2), 1, 0)
    assert placement.trainer.offload_optimizer
    with pytest.raises(rlmesh.ConfigError, match="does not fit in memory"):
        planner.place(16, 1, [DeviceSlot(0, gpu) for gpu in range(6)])


def test_a_cluster_run_that_names_no_gpu_and_does_not_fit_is_told_to_name_one(tmp_path):
    config = without_weights(on_one_node("Qwen/Qwen3-8B"), tmp_path, num_hidden_layers=400)
    config.cluster = ClusterConfig(launcher="slurm")
    config.kernels = "torch-fp32"  # to choose them for these shapes would take a minute
    with pytest.raises(rlmesh.ConfigError, match=r"name them in cluster\.gpu"):
        check_fits(make_plan(config, dry_run=True).placement)


def test_an_episode_of_131072_tokens_of_qwen3_8b_fits_on_a_node_with_sharded_activations(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    config = without_weights(on_one_node("Qwen/Qwen3-8B"), tmp_path, rope_scaling=yarn)
    config.trainer.tp = config.generator.tp = 8
    config.trainer.offload_optimizer = True
    config.algorithm.kl = 0

    def placed():
        return make_plan(config, dry_run=True).placement

    assert not placed().trainer.shard_activations
    config.rollout.max_context = 131_072
    config.rollout.max_tokens = 130_000
    placement = placed()
    assert placement.trainer.shard_activations
    assert min(placement.spare_bytes().values()) >= 0
    assert placement.limits.cache_tokens > 4 * 131_072
    config.trainer.shard_activations = False
    with pytest.raises(rlmesh.ConfigError, match="does not fit"):
        check_fits(placed())
    config.trainer.shard_activations = True
    config.trainer.recompute = False
    with pytest.raises(rlmesh.ConfigError, match=r"shard_activations needs trainer\.recompute"):
        placed()


def test_every_shipped_config_of_several_ranks_names_its_card():
    for name in rlmesh.configs.__all__:
        config = getattr(rlmesh.configs, name)()
        is_sharded = config.trainer.dp * config.trainer.tp > 1
        assert is_sharded == is_for_cards(name) == bool(config.cluster.gpu)


@pytest.mark.parametrize("name", ["gsm8k", "gsm8k_small", "dapo_math"])
def test_the_word_problem_configs_read_a_folder(name, tmp_path, monkeypatch, model_folder):
    for part in ("train", "test"):
        (tmp_path / f"{part}.jsonl").write_text(f'{{"question": "{part}?", "answer": "#### 2"}}')
    monkeypatch.setenv("GSM8K_FOLDER", str(tmp_path))
    config = registered()[name]()
    config.model = model_folder()
    config.rollout.max_tokens = 8
    config.rollout.max_context = 200
    plan = make_plan(config, dry_run=True)
    firsts = [next(prompts[0].in_order()) for prompts in (plan.train, plan.held_out)]
    assert [prompt.messages[0]["content"][:5] for prompt in firsts] == ["train", "test?"]
    monkeypatch.setenv("GSM8K_FOLDER", str(tmp_path / "train.jsonl"))  # it would be held out too
    with pytest.raises(rlmesh.ConfigError, match=r"GSM8K_FOLDER=.* is no folder"):
        registered()[name]()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7, so she has $1,200.00.", "5 * 240 = <<5*240=1200>>1200\n#### 1,200", 1),
        ("It is 72, after 2 months.", "#### 72", 0),
        ("In 2010-12", "#### 12", 1),
        ("It falls to -12.", "#### 12", 0),
        ("It falls to -12.", "#### -12", 1),
        ("He is left with -$3.", "#### -3", 1),
        ("It is \N{MINUS SIGN}3.", "#### -3", 1),
        ("It costs $.50", "#### 50", 0),
        ("She sells them.5 are left", "#### 5", 1),
        (r"\boxed{1{,}000}", "#### 1000", 1),
        ("1,2,3", 3, 1),
        ("No idea.", "None either.", 0),
    ],
)
def test_gsm8k_small_takes_the_last_number_for_the_answer(completion, answer, reward):
    assert registered()["gsm8k_small"]().task.reward(completion, answer) == reward


@pytest.fixture
def config(model_folder):
    task = rlmesh.Task([{"prompt": "Hello"}], lambda: 0)
    return rlmesh.Config(model=model_folder(), task=task, device="cpu")


def test_ranks_that_share_a_gpu_can_pass_for_hosts_of_their_own_to_use_nccl(config):
    config.device, config.kernels, config.trainer.dp = "auto", "torch-bf16", 2
    config.cluster = ClusterConfig(gpu="H100", gpus_per_host=1)
    placement = make_plan(config, dry_run=True).placement
    assert "dp over gloo" in placement.describe()
    assert placement.roles[0].nccl_variables(0) == {}

    config.cluster.nccl_on_shared_gpus = True
    placement = make_plan(config, dry_run=True).placement
    assert "dp over nccl" in placement.describe()
    first, second = map(placement.roles[0].nccl_variables, range(2))
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert first["NCCL_IB_DISABLE"] == "1"
    added = placement.place_replica(placement.roles_of("generator")[0], "generator1")
    assert added.nccl_variables(0)

    config.device = "cpu"
    assert "dp over gloo" in make_plan(config, dry_run=True).placement.describe()


def test_a_fixed_depth_of_drafts_is_named_if_the_run_does_not_fit(config, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_bytes", lambda: 1)
    config.generator.draft_tokens = 50
    with pytest.raises(rlmesh.ConfigError, match=r"Lower generator\.draft_tokens, trainer"):
        make_plan(config)


def test_as_memory_shrinks_the_plan_recomputes_then_cuts_the_cache_then_refuses(
    config, monkeypatch
):
    config.rollout.prompts = 1000
    config.trainer.microbatch_tokens = 100_000

    def placed(free):
        monkeypatch.setattr(hardware, "free_host_bytes", lambda: free)
        return make_plan(config).placement

    roomy = placed(100 * GIB)
    tight = placed(roomy.planned_bytes().total())
    assert (roomy.trainer.recompute, tight.trainer.recompute) == (False, True)
    tighter = placed(tight.planned_bytes().total())
    assert tiny.MAX_CONTEXT < tighter.limits.cache_tokens < tight.limits.cache_tokens
    with pytest.raises(rlmesh.ConfigError, match=r"(?s)does not fit in memory.*microbatch_tokens"):
        placed(GIB)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        (ClusterConfig(launcher="workers"), "go together"),
        (
            ClusterConfig(launcher="workers", workers=("node7:22",)),
            "tcp://HOST:PORT or ipc:///PATH",
        ),
        (ClusterConfig(hosts=2), "need the launcher 'slurm' or 'kubernetes'"),
        (ClusterConfig(env={"A=B": "1"}), "cluster.env has 'A=B'"),
        (ClusterConfig(env={"A": None}), "a text or an integer"),
        (ClusterConfig(gpu="h100"), "did you mean 'H100'"),
        (ClusterConfig(launcher="slurm", hosts=2), "pip install --no-deps torchstore"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(config, monkeypatch, cluster, message):
    monkeypatch.setattr(store, "is_installed", lambda: False)
    with pytest.raises(rlmesh.ConfigError, match=message):
        make_plan(replace(config, cluster=cluster))
