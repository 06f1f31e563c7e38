"""Episodes of several turns, and tools."""

import asyncio
import json
import sys
import time
from contextlib import closing, suppress

import pytest

from rlmesh import ConfigError, RunError, Task
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig, RolloutConfig
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.rollout.tools import Tools
from rlmesh.samples import with_lists
from rlmesh.serving.trajectories import trajectory_of
from rlmesh.types import Sampling
from rlmesh.workers.pool import Pool
from scripts.random_models import TEMPLATE, save_tokenizer
from tests import tiny
from tests.chat_formats import TEMPLATES
from tests.test_tasks import QWEN3_TOKENS

FORGETFUL = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


def chat_format(folder, template=TEMPLATE, tokens=()):
    save_tokenizer(folder, template, tokens)
    return ChatFormat(load_tokenizer(folder), ChatConfig(), folder)


def play(*arguments, **task):
    return list(map(with_lists, play_with_arrays(*arguments, **task)))


def trajectories(episode):
    return list(map(trajectory_of, episode.samples))


def play_with_arrays(
    chat, sample, group_size=1, rows=({"prompt": "Hi", "n": 3},), limits=None, **task
):
    split = Split.open(Task(list(rows), lambda: 0, **task), "task", held_out=False)
    config = RolloutConfig(**{"max_tokens": 12, "max_context": 4000, **(limits or {})})
    with closing(Pool(config.reward_timeout_s)) as pool:
        rollout = Rollout(
            tiny.request_groups(sample), {0: split}, chat, pool, config, 0, RngStream.TRAIN, 1.0
        )
        return asyncio.run(
            rollout.run(list(PromptDataset(split, 0, chat, 4000).in_order()), group_size)
        )


def scripted(chat, *turns):
    """A policy that writes these texts, each a character at a time unless it is a token."""

    async def sample(request):
        tokens = chat.tokenizer.encode(turns[request.noise_key[-1]], add_special_tokens=False)
        return tiny.output(tokens)

    return sample


def sampled_text(chat, sequence):
    pairs = zip(*sequence, strict=True)
    return chat.tokenizer.decode([token for token, logprob in pairs if logprob is not None])


async def counting(chat, n):
    answers = [await chat.send()]
    return answers + [await chat.send(f"Again {number}") for number in range(1, n)]


def test_turns_follow_the_template_and_only_they_are_trained_on(tmp_path):
    chat = chat_format(tmp_path)
    [episode] = play(chat, scripted(chat, "A<|end|>", "cut", "C<|end|>"), episode=counting)
    [sequence] = episode.sequences
    assert (episode.result, episode.completion) == (["A", "cut", "C"], "C")
    assert sequence.tokens == chat.tokenizer.apply_chat_template(
        episode.messages, return_dict=False
    )
    assert sampled_text(chat, sequence) == "A<|end|>cutC<|end|>"


@pytest.mark.parametrize(
    ("template", "tokens", "end"),
    [(FORGETFUL, (), "<|end|>"), (TEMPLATES["qwen3"], QWEN3_TOKENS, "<|im_end|>")],
    ids=["template", "qwen3"],
)
def test_a_format_that_drops_old_thinking_gives_a_sequence_for_each_turn(
    tmp_path, template, tokens, end
):
    chat, turns = (
        chat_format(tmp_path, template, tokens),
        [f"<think>hm{n}</think>{n}{end}" for n in range(3)],
    )
    [with_arrays] = play_with_arrays(chat, scripted(chat, *turns), episode=counting)
    episode = with_lists(with_arrays)
    assert episode.result == ["0", "1", "2"]
    assert [sampled_text(chat, sequence) for sequence in episode.sequences] == turns
    assert "hm0" not in chat.tokenizer.decode(episode.tokens)
    assert {len(t.sampled) + t.other_tokens for t in trajectories(with_arrays)} == {
        episode.sampled_tokens
    }


@pytest.mark.parametrize("rewrites", [False, True])
def test_the_trainer_gets_the_sampled_ids_and_their_bits(model_folder, tmp_path, device, rewrites):
    """A random model writes bytes that are no UTF-8, so its ids are never those of their text."""
    last_two = TEMPLATE.replace("in messages", "in messages[-2:]")
    chat = chat_format(tmp_path, last_two if rewrites else TEMPLATE)
    generator, outputs = tiny.generator(tiny.decoder(model_folder(), device)), {}

    async def sample(request):
        [outputs[request.noise_key]] = generator.generate([request])
        return outputs[request.noise_key]

    episodes = play_with_arrays(chat, sample, 4, episode=counting)
    turns = [outputs[key] for key in sorted(outputs)]
    batch = [trajectory for episode in episodes for trajectory in trajectories(episode)]
    assert (len(batch) > 4) == rewrites
    assert any(
        chat.tokenizer.encode(chat.tokenizer.decode(t.tokens))[1:] != t.tokens.tolist()
        for t in turns
    )
    trained = [token for t in batch for token in t.tokens[t.sampled].tolist()]
    assert trained == [token for turn in turns for token in turn.tokens]
    scored = tiny.backward(
        tiny.trainer(model_folder(), device), batch, None, Sampling()
    ).trainer_logprobs
    assert tiny.same_bits(scored, [tiny.sampled_logprobs(trajectory) for trajectory in batch])


@pytest.mark.parametrize(
    ("limits", "finish"), [({"max_turns": 2}, "turns"), ({"max_context": 60}, "length")]
)
def test_an_episode_ends_at_its_limit_and_is_still_scored(tmp_path, limits, finish):
    chat = chat_format(tmp_path)
    [episode] = play(chat, scripted(chat, *["A<|end|>"] * 3), limits=limits, episode=counting)
    assert (episode.finish, episode.result, episode.reward) == (finish, None, 0)
    assert [message["role"] for message in episode.messages] == ["user", "assistant"] * 2


def test_an_episode_function_that_fails_or_waits_costs_its_own_episode(tmp_path, capsys):
    async def fragile(chat, n):
        await chat.send()
        await asyncio.sleep(100 * (n == 2))
        return 1 / n

    chat, rows = chat_format(tmp_path), [{"prompt": "Hi", "n": n} for n in range(3)]
    episodes = play(chat, scripted(chat, "A"), 1, rows, {"reward_timeout_s": 2}, episode=fragile)
    assert [(e.finish, e.reward) for e in episodes] == [
        ("error", None),
        ("stop", 0),
        ("error", None),
    ]
    assert "fragile failed, leaving out 2 episodes" in capsys.readouterr().err
    with pytest.raises(RunError, match=r"(?s)every episode.*test_turns\.py.*ZeroDivisionError"):
        play(chat, scripted(chat, "A"), 1, rows[:1], episode=fragile)


def test_an_episode_function_is_not_charged_for_those_that_block_the_loop(tmp_path):
    async def blocking(chat):
        await chat.send()
        await asyncio.sleep(0.01)
        time.sleep(0.1)
        await asyncio.sleep(0.01)

    chat = chat_format(tmp_path)
    episodes = play(chat, scripted(chat, "A"), 15, limits={"reward_timeout_s": 1}, episode=blocking)
    assert [episode.finish for episode in episodes] == ["stop"] * 15


def test_no_episode_function_can_change_the_data_exit_or_ignore_its_end(tmp_path):
    async def careless(chat, cards):
        await chat.send()
        if (card := cards.pop()) == "exit":
            sys.exit()
        while card == "loop":
            with suppress(BaseException):
                await chat.send("Again")
        return card

    chat, rows = (
        chat_format(tmp_path),
        [{"prompt": "Hi", "cards": [0, c]} for c in (1, "exit", "loop")],
    )
    episodes = play(chat, scripted(chat, "A", "B"), 2, rows, {"max_turns": 2}, episode=careless)
    assert [(e.finish, e.result) for e in episodes[1::2]] == [
        ("stop", 1),
        ("error", None),
        ("turns", None),
    ]


def divide(a: float, b: float = 2) -> float:
    """Divide two numbers.

    Args:
        a: The dividend.
    """
    if a < 0:
        time.sleep(100)
    return a / b


def test_a_schema_comes_from_the_signature_and_the_docstring():
    properties = {
        "a": {"description": "The dividend.", "type": "number"},
        "b": {"default": 2, "type": "number"},
    }
    assert Tools([divide]).schemas[0]["function"] == {
        "name": "divide",
        "description": "Divide two numbers.",
        "parameters": {"properties": properties, "required": ["a"], "type": "object"},
    }
    with pytest.raises(ConfigError, match="tool sleep's arguments have no JSON schema"):
        Tools([time.sleep])


@pytest.mark.parametrize(
    ("template", "tokens", "end"),
    [(TEMPLATE, (), "<|end|>"), (TEMPLATES["qwen3"], QWEN3_TOKENS, "<|im_end|>")],
    ids=["text", "qwen3"],
)
def test_the_model_reads_each_calls_result_or_error(tmp_path, template, tokens, end):
    def call(name, **arguments):
        return json.dumps({"name": name, "arguments": arguments})

    results = {
        call("divide", a=7): "3.5",
        '{"name": "divide", ': "Error: a call must be valid JSON",
        call("divde"): "Error: there is no tool 'divde'; did you mean 'divide'?",
        call("divide", a="x"): "Error: a: Input should be a valid number",
        call("divide", a=1, b=0): "Error: ZeroDivisionError",
        call("divide", a=-1): "Error: it ran past rollout.reward_timeout_s=2",
    }
    chat = chat_format(tmp_path, template, tokens)
    turns = ["".join(f"<tool_call>{text}</tool_call>" for text in results) + end, f"Done{end}"]
    [episode] = play(chat, scripted(chat, *turns), limits={"reward_timeout_s": 2}, tools=[divide])
    [sequence], read = episode.sequences, chat.tokenizer.decode(episode.tokens)
    assert (episode.completion, sampled_text(chat, sequence)) == ("Done", "".join(turns))
    assert "The dividend." in read
    for message, expected in zip(episode.messages[2:-1], results.values(), strict=True):
        assert message["content"].startswith(expected)
        assert expected in read
