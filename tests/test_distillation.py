import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import rlmesh
import rlmesh.configs
from rlmesh.config.flags import apply_flags
from rlmesh.run.identity import identity
from rlmesh.run.plan import make_plan, make_session_plan
from rlmesh.store.resuming import compare
from scripts.driver import lines
from scripts.random_models import SMALL_QWEN3_VL, SMALL_SMOLVLM, save_model, save_tokenizer
from scripts.small_run import noise_image
from tests import tiny

ROWS = [{"prompt": f"Say {number}"} for number in range(6)]
# Another family, with another size of embedding table, and fewer positions than the student.
TEACHER = tiny.MODELS["granite-moe"] | {"vocab_size": 1000, "max_position_embeddings": 200}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), TEACHER)


@pytest.fixture
def config(model_folder, teacher, tmp_path):
    task = rlmesh.Task(ROWS, eval_data=ROWS[:3])
    config = rlmesh.Config(model=model_folder("llama"), task=task, steps=2, out=tmp_path / "run")
    config.algorithm.name, config.reference.model = "distill", teacher
    config.rollout.prompts, config.rollout.group_size, config.rollout.max_tokens = 4, 1, 6
    config.trainer.lr = 1e-2
    return config


def logprobs_in_transformers(model, tokens, num_sampled, temperature):
    tokens = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(tokens[None]).logits[0, :-1, : tiny.NUM_TOKEN_IDS] / temperature
    return logits.log_softmax(1).gather(1, tokens[1:, None])[-num_sampled:, 0].numpy()


def test_a_student_that_is_its_own_teacher_has_a_loss_of_exactly_zero(config):
    config.reference.model, config.reference.tp = config.model, 2
    config.precision, config.trainer.lora_rank = "fp8", 4
    config.rollout.temperature, config.rollout.top_p, config.rollout.staleness = 0.7, 0.8, 1
    config.rollout.max_tokens = 2  # so that answers are cut off, which is no cause for advice here
    with tiny.logged_warnings() as warnings, rlmesh.Experiment(config) as run:
        training = run.train()
        with pytest.raises(rlmesh.ConfigError, match="group_size=1 must be at least 2"):
            run.change(reward=lambda completion: len(completion))
    assert [line["staleness"] for line in training.metrics] == [0, 1]
    for line in training.metrics:
        assert (line["loss"], line["kl"], line["grad_norm"]) == (0.0, 0.0, 0.0)
        assert (line["updates"], line["left_out_episodes"], line["reward"]) == (1, 0, None)
    assert [evaluation.kl for evaluation in training.evaluations] == [0.0, 0.0]
    assert warnings == []
    assert "left out" not in (run.out / "report.html").read_text()


def test_an_advantage_is_the_teachers_logprob_minus_the_students_plus_that_of_the_reward(
    config, teacher, tmp_path
):
    def recording_loss(tokens):
        for advantages in tokens.advantages.split(tokens.sequence_lengths):
            with (tmp_path / "advantages.jsonl").open("a") as file:
                print(json.dumps(advantages.tolist()), file=file)
        return -tokens.log_ratios.exp() * tokens.advantages

    def number_in_group(episode):
        return [3.0, 1.0, None][episode.episode]

    config.task = [
        rlmesh.Task(ROWS, (number_in_group, 2.0), name="rewarded"),
        rlmesh.Task(ROWS, eval_data=ROWS[:3], name="plain"),
    ]
    config.steps, config.rollout.group_size, config.algorithm.loss = 1, 3, recording_loss
    config.rollout.temperature, config.rollout.top_k = 1.5, 5
    config.eval.temperature = 1.5
    with rlmesh.Experiment(config) as run:
        (tmp_path / "advantages.jsonl").unlink()  # of the trial before the start
        training = run.train()
        run._config.eval.temperature = 0
        greedy = run.evaluate()

    models = [tiny.in_transformers(folder, torch.float32) for folder in (config.model, teacher)]

    def kl_of(tokens, logprobs):
        num_sampled = sum(logprob is not None for logprob in logprobs)
        return np.subtract(*(logprobs_in_transformers(m, tokens, num_sampled, 1.5) for m in models))

    episodes = lines(run.out / "episodes.jsonl")
    by_task = {"rewarded": [2.0, -2.0, None], "plain": [0.0, 0.0, 0.0]}
    assert {episode["task"] for episode in episodes} == by_task.keys()
    assert [e["advantage"] for e in episodes] == [
        by_task[e["task"]][e["episode"]] for e in episodes
    ]
    trained = [episode for episode in episodes if episode["advantage"] is not None]
    kls = [kl_of(episode["tokens"], episode["logprobs"]) for episode in trained]
    expected = np.concatenate([e["advantage"] - kl for e, kl in zip(trained, kls, strict=True)])
    found = np.concatenate(lines(tmp_path / "advantages.jsonl"))
    assert np.abs(np.concatenate(kls)).mean() > 0.5  # far more than bf16's rounding
    np.testing.assert_allclose(found, expected, atol=0.1)

    [line] = training.metrics
    assert line["kl"] == pytest.approx(np.concatenate(kls).mean(), abs=0.02)
    assert line["loss"] == pytest.approx(-found.mean(), abs=1e-5)
    assert line["left_out_episodes"] == len(episodes) - len(trained)
    assert line["logprob_gap"] == 0.0
    before, after = training.evaluations
    held_out = np.concatenate([kl_of(e.tokens, e.logprobs) for e in before.episodes])
    assert before.kl == pytest.approx(held_out.mean(), abs=0.02)
    # Greedy answers would give no KL, so it still comes from samples at the rollout's temperature.
    assert [e.tokens for e in greedy.episodes] != [e.tokens for e in after.episodes]
    assert greedy.kl == after.kl


def test_the_teacher_has_its_own_layout_memory_context_and_precision(config, teacher):
    config.reference.tp, config.reference.precision, config.trainer.lora_rank = 4, "fp8", 4
    plan = make_plan(config)  # 4 ranks do not divide the student's 6 heads
    [role] = plan.placement.roles_of("reference")
    spec = plan.placement.for_role(role).spec
    assert (spec.folder, spec.vocab_size, spec.fp8, spec.lora_rank) == (teacher, 1000, True, 0)
    assert (role.sharding.tp, role.sharding.ep) == (4, 4)
    assert plan.config.rollout.max_context == 200
    assert not plan.placement.spec.fp8

    config.reference.tp, config.reference.precision, config.rollout.max_context = 1, None, 64
    with_teacher = make_plan(config).placement.rank_bytes
    config.reference.model = config.model
    without = make_plan(config).placement.rank_bytes
    assert [role for role in without if without[role] != with_teacher[role]] == ["reference"]


def test_a_session_or_a_kl_term_gets_the_teacher_too(config, teacher):
    config.algorithm.name = "grpo"
    plans = [make_session_plan(config, with_reference=False)]
    config.task.reward, config.rollout.group_size, config.algorithm.kl = lambda: 1, 2, 0.1
    for plan in [*plans, make_plan(config)]:
        [role] = plan.placement.roles_of("reference")
        assert plan.placement.for_role(role).spec.folder == teacher


def test_a_tokenizer_is_compared_by_what_its_ids_mean(config, teacher, model_folder, tmp_path):
    folder = config.reference.model = shutil.copytree(teacher, tmp_path / "teacher")
    save_tokenizer(folder, template="{{ messages[0].content }}")
    make_plan(config)

    save_tokenizer(folder, extra_tokens=["<think>"])
    with pytest.raises(rlmesh.ConfigError, match="259 is '<think>' to it, and no token to the"):
        make_plan(config)

    save_tokenizer(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(rlmesh.ConfigError, match=r"reference.model=.*in 2 of the ids: 64 is 'b'"):
        make_plan(config)

    config.reference.model = model_folder("qwen2")  # to whose tokenizer transformers adds a token
    assert len(transformers.AutoTokenizer.from_pretrained(config.reference.model)) == 260
    assert make_plan(config).placement.teacher.num_token_ids == tiny.NUM_TOKEN_IDS


@pytest.mark.parametrize("shape", [SMALL_QWEN3_VL, SMALL_SMOLVLM], ids=["qwen3-vl", "smolvlm"])
def test_images_need_a_teacher_that_writes_them_as_the_student_does(config, shape, tmp_path):
    config.model = save_model(tmp_path / "student", shape)
    folder = config.reference.model = shutil.copytree(config.model, tmp_path / "teacher")
    config.task = rlmesh.Task([{"prompt": "Look", "images": [noise_image(0)]}])
    assert make_plan(config).placement.teacher.vision is not None

    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor.size["longest_edge"] *= 2
    processor.save_pretrained(folder)
    with pytest.raises(rlmesh.ConfigError, match="its processor writes an image of"):
        make_plan(config)

    (folder / "processor_config.json").unlink()
    with pytest.raises(rlmesh.ConfigError, match="it takes only text, and the rows have images"):
        make_plan(config)
    config.task = rlmesh.Task(ROWS)
    make_plan(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.kl": 0.1}, "algorithm.kl=0.1 must be 0"),
        ({"algorithm.resamples": 2}, "algorithm.resamples=2 must be 0"),
        ({"algorithm.advantage": len}, "algorithm.advantage needs a task with a reward"),
        ({"task.reward": lambda: 1}, "rollout.group_size=1 must be at least 2"),
        ({"rollout.max_context": 300}, "max_context=300 is past reference.model's 200 positions"),
        ({"reference.tp": 3}, "reference.tp=3"),
        ({"reference.model": "./nowhere"}, "reference.model='./nowhere'.* is not a folder"),
        ({"reference.model": None, "reference.precision": "fp8"}, "needs reference.model"),
        (
            {"algorithm.name": "grpo", "task.reward": lambda: 1, "rollout.group_size": 2},
            "reference.model needs algorithm.name='distill', or algorithm.kl",
        ),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_by_name(config, settings, message):
    for name, value in settings.items():
        section, field = name.split(".")
        setattr(getattr(config, section), field, value)
    with pytest.raises(rlmesh.ConfigError, match=message):
        make_plan(config)


def test_a_run_resumes_only_with_its_teacher_wherever_that_is(config, teacher, tmp_path):
    def identity_with(model, precision=None):
        config.reference.model, config.reference.precision = model, precision
        return identity(make_plan(config))

    with tiny.logged_warnings() as warnings:
        none = identity_with(None)
    assert "is its own teacher" in warnings[0]
    assert identity_with(config.model).record == none.record

    taught = identity_with(teacher)
    moved = identity_with(shutil.copytree(teacher, tmp_path / "moved"))
    assert compare(taught.record, moved, []).conflicts == []
    for old, new in [(taught, none), (none, taught), (taught, identity_with(teacher, "fp8"))]:
        [conflict] = compare(old.record, new, []).conflicts
        assert conflict.startswith("its reference.model is")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_flag_replaces_the_teacher_that_a_config_names():
    config = rlmesh.configs.distill_smollm2()
    config.out = "somewhere"
    for text, expected in [("./other", "./other"), ("None", None)]:
        changed = apply_flags(config, ["--reference.model", text], "", "", ())
        assert changed.reference.model == expected
