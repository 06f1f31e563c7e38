"""`Session`, on real meshes. The tests of one layout share them, and each begins at its start."""

import asyncio
import json
import sys
import time
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import rlmesh
from rlmesh import ConfigError, RunError, Sample
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.store import checkpoints
from scripts.driver import ranks, workers
from tests import drift, tiny
from tests.runs import assert_gone, without_fork_servers

ADVANTAGES = [1.0, -0.5, 0.25, -2.0, 0.0, 0.5]


def config_for(folder):
    config = rlmesh.Config(model=folder)
    config.rollout.max_tokens = 6
    config.rollout.max_context = 64
    config.rollout.staleness = 1
    config.trainer.lr = 1e-3
    config.trainer.microbatch_tokens = 32
    return config


@pytest.fixture(scope="module")
def shared(model_folder, tmp_path_factory):
    with rlmesh.Session(config_for(model_folder("llama")), reference=True) as session:
        yield session, session.save_state(tmp_path_factory.mktemp("start"))


@pytest.fixture
def session(shared):
    session, start = shared
    session.load_state(start)
    return session


def draw(session, **settings):
    """Samples of two prompts, and of unequal lengths."""
    first = session.sample(session.encode("Hi"), 4, seed=1, **settings)
    return first + session.sample(session.encode("Hello"), 2, max_tokens=3, seed=2, **settings)


def bits(samples):
    return [(sample.tokens.tobytes(), sample.logprobs.tobytes()) for sample in samples]


def train_step(session, lr=None):
    result = session.forward_backward(draw(session), advantages=ADVANTAGES)
    step = session.optim_step(lr)
    session.sync_weights()
    return result, step


def test_a_sample_has_its_prompt_and_logprobs_where_it_was_sampled(session):
    prompt = session.encode("Hi")
    assert prompt == session.encode([{"role": "user", "content": "Hi"}])
    samples = session.sample(prompt, n=3, max_tokens=5, seed=0)
    for sample in samples:
        assert sample.tokens[: len(prompt)].tolist() == prompt
        assert np.isnan(sample.logprobs).tolist() == [True] * len(prompt) + [False] * 5
        assert (sample.finish, sample.version) == ("length", session.version)
        assert sample.text == session.tokenizer.decode(sample.tokens[len(prompt) :])
    assert len(set(bits(samples))) == 3
    assert session.sample(prompt, n=2, max_tokens=5, seed=0) == samples[:2]
    assert session.sample(prompt) != session.sample(prompt)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"temperature": 0.6, "top_k": 20, "top_p": 0.9}]
)
def test_the_trainer_scores_samples_with_their_own_bits(session, settings):
    samples = draw(session, **settings)
    expected = [sample.logprobs for sample in samples]
    result = session.forward_backward(samples, advantages=ADVANTAGES)
    assert result.logprob_gap == 0.0
    assert tiny.same_bits(result.logprobs, expected)
    assert tiny.same_bits(session.logprobs(samples), expected)


def test_the_reference_keeps_the_first_weights_and_the_generator_the_last_synced(session):
    samples = draw(session)
    expected = [sample.logprobs for sample in samples]
    session.forward_backward(samples, advantages=ADVANTAGES)
    assert session.optim_step().applied
    assert not tiny.same_bits(session.logprobs(samples), expected)
    assert tiny.same_bits(session.logprobs(samples, reference=True), expected)
    assert draw(session) == samples

    assert session.sync_weights() == session.version == samples[0].version + 1
    assert bits(draw(session)) != bits(samples)
    assert session.check_parity(samples).logprob_gap == 0.0
    assert session.forward_backward(samples, advantages=ADVANTAGES).logprob_gap is None
    assert session.forward_backward(draw(session), advantages=ADVANTAGES).logprob_gap == 0.0


def test_two_calls_on_parts_of_a_batch_equal_one_on_all_of_it(session):
    samples = draw(session)
    whole = session.forward_backward(samples, advantages=ADVANTAGES)
    norm = session.optim_step(lr=0).grad_norm
    parts = [
        session.forward_backward(samples[part], advantages=ADVANTAGES[part], batch=samples)
        for part in (slice(1), slice(1, None))
    ]
    assert [part.logprob_gap for part in parts] == [0.0, 0.0]  # a rate of 0 has moved no weight
    assert whole.loss == pytest.approx(-np.mean(ADVANTAGES))
    assert parts[0].loss + parts[1].loss == pytest.approx(whole.loss)
    assert session.optim_step(lr=0).grad_norm == pytest.approx(norm, rel=1e-2)


def test_advantages_for_each_token_and_a_users_loss_give_the_same_gradient(session):
    samples = draw(session)
    for_tokens = [np.full(len(s.tokens), a) for s, a in zip(samples, ADVANTAGES, strict=True)]
    norms = []
    for arguments in [
        {"advantages": ADVANTAGES},
        {"advantages": for_tokens},
        {"advantages": [a[s.mask] for s, a in zip(samples, for_tokens, strict=True)]},
        {"advantages": ADVANTAGES, "loss": lambda t: -t.trainer_logprobs * t.advantages},
    ]:
        session.forward_backward(samples, **arguments)
        norms.append(session.optim_step(lr=0).grad_norm)
    assert norms == [norms[0]] * 4
    assert norms[0] > 0


def test_cross_entropy_on_marked_tokens_of_ones_own_is_that_of_transformers(session, model_folder):
    sample = Sample.from_tokens([5, 6, 7], [8, 9, 10, 11])
    sample.logprobs[4] = np.nan
    result = session.forward_backward([sample], loss=lambda tokens: -tokens.trainer_logprobs)
    model = AutoModelForCausalLM.from_pretrained(model_folder("llama"), dtype=torch.float32)
    logits = model(torch.tensor([[5, 6, 7, 8, 9, 10]])).logits[0, [2, 4, 5], : tiny.NUM_TOKEN_IDS]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([8, 10, 11]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert np.isnan(result.logprobs[0]).tolist() == np.isnan(sample.logprobs).tolist()
    assert (result.num_tokens, result.logprob_gap) == (3, None)
    assert result.loss == pytest.approx(loss.item(), rel=1e-2)
    assert session.optim_step(lr=0).grad_norm == pytest.approx(norm.item(), rel=3e-2)


def test_joined_turns_and_shortened_samples_are_checked_where_the_generator_drew_them(
    session, capsys
):
    [first] = session.sample([5, 6])
    [second] = session.sample([*first.tokens, 7, 8])
    logprobs = second.logprobs.copy()
    logprobs[: len(first.tokens)] = first.logprobs
    joined = replace(second, logprobs=logprobs)
    shortened = replace(first, tokens=first.tokens[:-1], logprobs=first.logprobs[:-1])
    parity = session.forward_backward([joined, shortened], advantages=[1, -1]).parity
    assert (parity.logprob_gap, parity.mismatched_tokens) == (0.0, 0)
    assert parity.checked_tokens == 2 * first.mask.sum() + second.mask.sum() - 1
    assert "version=None" not in capsys.readouterr().err

    joined.logprobs[1] = 0  # of the prompt
    assert session.check_parity([joined]).mismatched_tokens == 1
    assert "version=None" in capsys.readouterr().err
    shortened.origin.logit_checksums[2] ^= 1
    with pytest.raises(RunError, match=r"position 2 .* their logits differ"):
        session.check_parity([shortened])


def test_a_users_loss_gets_the_proximal_logprobs_that_are_given_or_that_stale_samples_have(session):
    def unclipped(tokens):
        return -(tokens.trainer_logprobs - tokens.proximal_logprobs).exp()

    samples = draw(session)
    halved = [sample.logprobs - np.log(2) for sample in samples]
    result = session.forward_backward(samples, loss=unclipped, proximal_logprobs=halved)
    assert result.loss == pytest.approx(-2, rel=1e-5)
    train_step(session)
    assert session.forward_backward(samples, loss=unclipped).loss == pytest.approx(-1)


def test_saving_again_keeps_what_a_user_has_added_and_nothing_of_the_earlier_save(
    session, tmp_path
):
    state = session.save_state(tmp_path / "state")
    model = session.export(state / "model")
    own = {file.name for file in model.iterdir()}
    (state / "loop.json").write_text("7")
    (model / "README.md").write_text("mine")
    (state / "shard-00002-of-another-layout.safetensors").touch()
    (model / "model.safetensors.index.json").touch()
    session.save_state(state)
    session.export(model)
    session.load_state(state)
    assert (state / "loop.json").read_text() == "7"
    assert {file.name for file in model.iterdir()} == own | {"README.md"}
    assert list(tmp_path.iterdir()) == [state]


def test_a_loaded_state_goes_on_as_the_saved_one_did(session, tmp_path):
    def go_on():
        unseeded = session.sample([5, 6], 2)
        _, step = train_step(session)
        weights = session.export(tmp_path / "model") / "model.safetensors"
        return bits(unseeded), step.grad_norm, weights.read_bytes()

    train_step(session)
    session.sample([5, 6])
    session.save_state(tmp_path / "state")
    first = go_on()
    session.load_state(tmp_path / "state")
    assert go_on() == first
    assert go_on() != first


def test_the_async_forms_overlap_and_give_what_the_blocking_ones_do(session):
    prompts = [session.encode(text) for text in ("One", "Two", "Three")]

    async def in_a_notebook():
        groups = await asyncio.gather(*(session.sample_async(p, 2, seed=3) for p in prompts))
        samples = [sample for group in groups for sample in group]
        result, again = await asyncio.gather(
            session.forward_backward_async(samples, advantages=ADVANTAGES),
            session.sample_async(prompts[0], 2, seed=3),
        )
        assert (result.logprob_gap, again) == (0.0, groups[0])
        assert groups == [session.sample(prompt, 2, seed=3) for prompt in prompts]

    asyncio.run(in_a_notebook())


def test_bad_input_is_named_and_costs_neither_the_session_nor_its_gradient(session, tmp_path):
    with pytest.raises(ConfigError, match="no gradient"):
        session.optim_step()
    samples = draw(session)
    session.forward_backward(samples, advantages=ADVANTAGES)
    norm = session.optim_step(lr=0).grad_norm
    session.forward_backward(samples, advantages=ADVANTAGES)
    (tmp_path / "state.json").write_text("mine")
    train = session.forward_backward
    for call, message in [
        (lambda: session.sample("Hi"), "session.encode"),
        (lambda: session.sample([10**6]), "token id 1000000"),
        (lambda: session.sample([5], n=0), "n=0"),
        (lambda: session.sample([5], top_p=2), "top_p=2"),
        (lambda: session.sample([5] * 60), "max_context=64"),
        (lambda: Sample([5, 6], [np.nan]), "2 tokens and 1 logprobs"),
        (lambda: session.logprobs([Sample.from_tokens([5], [6] * 64)]), "max_context=64"),
        (lambda: train(samples), "needs advantages"),
        (lambda: train([], advantages=[]), "a token to train on"),
        (lambda: train(samples, advantages=[1]), "6 samples and 1 advantages"),
        (lambda: train(samples[:1], advantages=[np.nan]), "must be finite"),
        (lambda: train(samples[:1], advantages=[[1, 2]]), r"shape \(2,\)"),
        (lambda: train(samples, loss=lambda t: t.trainer_logprobs.sum()), "loss"),
        (lambda: train(samples, loss=lambda t: 1 / 0), "ZeroDivisionError"),
        (lambda: train(samples, loss=lambda t: t.log_ratios * session.version), "cannot be sent"),
        (lambda: session.check_parity([Sample.from_tokens([5], [6])]), "your own tokens"),
        (lambda: session.optim_step(lr=-1), "lr=-1"),
        (lambda: session.export(tmp_path), "neither an empty folder"),
        (lambda: session.save_state(tmp_path), "neither an empty folder"),
        (lambda: session.load_state(tmp_path), "no checkpoint"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert session.optim_step(lr=0).grad_norm == norm
    assert [file.name for file in tmp_path.iterdir()] == ["state.json"]


def fail_on_the_last_sample(session):
    def fragile(tokens):
        if tokens.advantages.min() < -100:
            raise ValueError("too negative")
        return -tokens.trainer_logprobs * tokens.advantages

    with pytest.raises(RunError, match="too negative"):
        session.forward_backward(draw(session), advantages=[1] * 5 + [-1000], loss=fragile)


def test_a_loss_that_fails_or_cannot_be_imported_on_the_trainer_costs_only_the_gradient(
    session, monkeypatch
):
    module = types.ModuleType("only_in_the_driver")
    exec("def loss(tokens): return -tokens.trainer_logprobs", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(RunError, match="No module named 'only_in_the_driver'"):
        session.forward_backward(draw(session), loss=module.loss)
    fail_on_the_last_sample(session)
    with pytest.raises(ConfigError, match="no gradient"):
        session.optim_step()
    assert train_step(session)[0].logprob_gap == 0.0


@pytest.mark.parametrize("is_on_the_trainer", [False, True])
def test_an_interrupt_drops_the_whole_gradient_whenever_it_comes(
    session, tmp_path, is_on_the_trainer
):
    begun = tmp_path / "begun"
    released = tmp_path / "released"

    def slow(tokens):
        is_the_trial = tokens.sequence_lengths == [2, 1]
        if is_the_trial != is_on_the_trainer:
            begun.touch()
            while not released.exists():
                time.sleep(0.01)
        return -tokens.trainer_logprobs

    async def interrupt():
        call = asyncio.create_task(session.forward_backward_async(samples, loss=slow))
        while not begun.exists() and not call.done():
            await asyncio.sleep(0.01)
        call.cancel()

    samples = draw(session)
    session.forward_backward(samples, advantages=ADVANTAGES)
    norm = session.optim_step(lr=0).grad_norm
    session.forward_backward(samples, advantages=ADVANTAGES)
    asyncio.run(interrupt())
    try:
        with pytest.raises(ConfigError, match="no gradient"):
            session.optim_step()
    finally:
        released.touch()
    session.forward_backward(samples, advantages=ADVANTAGES)
    assert session.optim_step(lr=0).grad_norm == norm


def test_a_gradient_that_is_not_finite_changes_no_weight(session):
    samples = draw(session)
    session.forward_backward(samples, advantages=[1e38] * 6)
    assert not session.optim_step().applied
    assert tiny.same_bits(session.logprobs(samples), [sample.logprobs for sample in samples])


@pytest.mark.processes
def test_a_state_opens_on_another_layout_which_has_the_same_samples(
    session, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_OPENING_BYTES", 0)  # so that only the ranks read tensors
    train_step(session)
    session.save_state(tmp_path / "state")
    samples = draw(session)
    _, expected = train_step(session)
    config = config_for(model_folder("llama"))
    config.trainer.dp = 2
    with rlmesh.Session(config) as other:
        other.load_state(tmp_path / "state")
        other.save_state(tmp_path / "damaged")
        for file in (tmp_path / "damaged").glob("shard-*"):  # each is another rank's to read
            whole = file.read_bytes()
            file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
            with pytest.raises(ConfigError, match=f"a damaged one: {file.name} has changed"):
                other.load_state(tmp_path / "damaged")
            file.write_bytes(whole)
        assert bits(draw(other)) == bits(samples)
        fail_on_the_last_sample(other)  # which only the second rank has
        with pytest.raises(RunError, match="cannot write"):
            other.export(tmp_path / "state" / "state.json" / "model")
        result, step = train_step(other)
        assert result.logprob_gap == 0.0
        assert step.grad_norm == pytest.approx(expected.grad_norm, rel=1e-2)
        assert other.forward_backward(draw(other)[:1], advantages=[1]).logprob_gap == 0.0
        with pytest.raises(ConfigError, match="no reference model"):
            other.logprobs(samples, reference=True)


@pytest.mark.processes
def test_references_share_the_waiting_groups_and_those_of_one_that_dies(
    model_folder, tmp_path, monkeypatch
):
    config = replace(config_for(model_folder("llama")), out=tmp_path)
    config.reference.replicas = 2
    call_first = RoleMesh.call_first
    calls = []

    async def die_in_the_first_call(mesh, endpoint, trajectories, temperature):
        calls.append((mesh.role.name, len(trajectories)))
        if len(calls) == 1:
            ranks(tmp_path, mesh.role.name)[-1].kill()
        return await call_first(mesh, endpoint, trajectories, temperature)

    async def score_each():
        score = session._policy.reference_logprobs
        return [found for [found] in await asyncio.gather(*(score([one]) for one in samples))]

    with rlmesh.Session(config, reference=True) as session:
        samples = draw(session) + draw(session, temperature=0.5)[:2]
        monkeypatch.setattr(RoleMesh, "call_first", die_in_the_first_call)
        found = session._events.run(score_each())
    assert tiny.same_bits(found, [sample.logprobs for sample in samples])
    names, sizes = zip(*calls, strict=True)
    assert sorted(names[:2]) == ["reference0", "reference1"]
    assert (sizes[:2], sum(sizes)) == ((4, 2), 4 + len(samples))


@pytest.mark.processes
def test_lora_in_fp8_is_exact_and_exports_its_adapters_and_closing_leaves_nothing(
    model_folder, tmp_path
):
    config = replace(config_for(model_folder("llama")), precision="fp8")
    config.trainer.lora_rank = 4
    config.trainer.tp = 2
    before = workers()
    with rlmesh.Session(config) as session:
        started = [process for process in without_fork_servers(workers()) if process not in before]
        assert [train_step(session, 1e-2)[0].logprob_gap for _ in range(2)] == [0.0, 0.0]
        adapter = session.export(tmp_path / "model") / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["r"] == 4
    assert all(weight.any() for weight in load_file(adapter / "adapter_model.safetensors").values())
    assert len(started) >= 3
    assert_gone(started)
    with pytest.raises(RunError, match="closed"):
        session.sample([5])


def test_a_generator_whose_weight_is_one_step_off_is_found_at_any_temperature(session):
    """It spoils the shared generator, and so comes last."""
    session._events.run(drift.start_drifting(session._meshes))
    session.sync_weights()
    samples = draw(session, top_k=1)
    assert not np.concatenate([sample.logprobs[sample.mask] for sample in samples]).any()
    with pytest.raises(RunError, match="their logits differ"):
        session.forward_backward(samples, advantages=[0] * 6)
    with pytest.raises(RunError, match="disagree"):
        session.check_parity(draw(session, temperature=0))
