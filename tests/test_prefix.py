"""A prompt may end in the beginning of the assistant's answer."""

from pathlib import Path

import pytest

from rlmesh import ConfigError, Task
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig
from rlmesh.rollout.demonstrations import DemonstrationDataset
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from tests.chat_formats import TEMPLATES, named_renderer, published, renderer_names, tokenizer_with
from tests.test_chat_formats import AGAIN, QUESTION, UNREADABLE, encode
from tests.test_turns import chat_format, counting, play, sampled_text, scripted


def begun(content, reasoning=None):
    message = {"role": "assistant", "content": content}
    return message if reasoning is None else message | {"reasoning_content": reasoning}


def dataset(chat, *prompts):
    task = Task([{"prompt": prompt} for prompt in prompts], lambda: 0)
    return PromptDataset(Split.open(task, "task", held_out=False), 0, chat, 4000)


def check_prefixes(chat):
    """Each prefix is the start of the ids of a whole answer, or both are refused."""
    prompt = chat.render([QUESTION])
    plain = begun("It will rain.")
    reasoned = begun("It will rain.", "Clouds are low.")
    for prefix, whole, end in [
        (begun("It will "), plain, "It will "),
        (begun("It", "Clouds are low."), reasoned, "It"),
        (begun("", "Clouds are "), reasoned, "Clouds are "),
        (begun("<think>Clouds"), reasoned, "Clouds"),
        (begun("<think>"), reasoned, ""),
    ]:
        try:
            expected = chat.as_sampled(prompt, [QUESTION], whole)
        except ValueError:
            assert whole is reasoned
            with pytest.raises(ValueError, match=r"reasoning|leaves out"):
                chat.render_text([QUESTION, prefix])
            continue
        tokens = chat.prefix_tokens([QUESTION], prefix)
        assert tokens == expected[: len(tokens)]
        assert chat.tokenizer.decode(tokens).endswith(end)
        assert chat.render_text([QUESTION, prefix]) == prompt + tokens
        message, _ = chat.parse(prompt, expected, (), (), len(tokens))
        assert message["content"].strip() == "It will rain."
        assert ("Clouds are low." in message.get("reasoning_content", "")) == (whole is reasoned)

    controls = chat.escaper.control_tokens
    markup = [token for token in chat.prefix_tokens([QUESTION], begun("a")) if token in controls]
    forged = chat.prefix_tokens([QUESTION], begun("".join(controls.values())))
    assert [token for token in forged if token in controls] == markup


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.startswith(UNREADABLE)])
def test_a_published_template_continues_a_prefix_or_refuses_its_reasoning(name):
    check_prefixes(published(name))


@pytest.mark.parametrize("name", renderer_names())
def test_a_named_renderer_continues_a_prefix_or_refuses_its_reasoning(name):
    check_prefixes(named_renderer(name))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3"])
def test_a_prefix_is_written_as_transformers_continues_a_final_message(name):
    chat = published(name)
    messages = [QUESTION, begun("No."), AGAIN, begun("It will")]
    expected = chat.tokenizer.apply_chat_template(
        messages, continue_final_message=True, tokenize=False
    )
    assert chat.render_text(messages) == encode(chat, expected)


@pytest.mark.parametrize(
    ("name", "prefix", "end"),
    [
        ("gptoss", begun("It"), "<|start|>assistant<|channel|>final<|message|>It"),
        ("gptoss", begun("", "Hm"), "<|start|>assistant<|channel|>analysis<|message|>Hm"),
        ("deepseek_r1_distill", begun("<think>\nHm"), "\uff5c><think>\nHm"),
        ("deepseek_r1_distill", begun("It"), "\uff5c><think>\n\n</think>\n\nIt"),
        ("qwen2_5", begun("<think>\nHm\n"), "assistant\n<think>\nHm\n"),
        ("qwen2_5", begun("Let me see.\n<think>"), "assistant\nLet me see.\n<think>"),
        ("qwen3", begun("<think>\nHm\n</think>\n\n"), "assistant\n<think>\nHm\n</think>\n\n"),
        ("qwen3", begun(""), "<|im_start|>assistant\n"),
    ],
)
def test_a_prefix_stands_where_the_model_would_have_written_it(name, prefix, end):
    chat = published(name)
    assert chat.tokenizer.decode(chat.render_text([QUESTION, prefix])).endswith(end)


def test_plain_text_goes_on_with_the_prefix_as_text():
    chat = ChatFormat(tokenizer_with([]), ChatConfig(template=None), Path("none"))
    tokens = chat.render_text([QUESTION, begun(" A: <EOS>")])
    assert chat.tokenizer.decode(tokens) == "Will it rain? A: <EOS>"
    assert chat.tokenizer.eos_token_id not in tokens
    with pytest.raises(ValueError, match="no reasoning"):
        chat.render_text([QUESTION, begun("", "Hm")])


def test_the_prefix_is_part_of_the_first_answer_and_is_not_trained_on(tmp_path):
    chat = chat_format(tmp_path)
    rows = [{"prompt": [QUESTION, begun("It ")], "n": 2}]
    policy = scripted(chat, "will<|end|>", "Yes<|end|>")
    [episode] = play(chat, policy, rows=rows, episode=counting)
    [sequence] = episode.sequences
    assert episode.result == ["It will", "Yes"]
    assert episode.messages[episode.prompt_messages] == begun("It will")
    assert sequence.tokens == chat.tokenizer.apply_chat_template(
        episode.messages, return_dict=False
    )
    assert sampled_text(chat, sequence) == "will<|end|>Yes<|end|>"


def test_a_stop_text_counts_only_after_the_prefix(tmp_path):
    chat = chat_format(tmp_path)
    rows = [{"prompt": [QUESTION, begun("One.\n")]}]
    [episode] = play(chat, scripted(chat, "Two.\n"), rows=rows, limits={"stop": ("\n",)})
    assert episode.completion == episode.raw_completion == "One.\nTwo."


def test_a_prefix_may_begin_a_tool_call(tmp_path):
    def double(n: int):
        """Double a number."""
        return 2 * n

    chat = chat_format(tmp_path)
    rows = [{"prompt": [QUESTION, begun('<tool_call>{"name": "double", "arguments":')]}]
    turns = [' {"n": 21}}</tool_call><|end|>', "Done<|end|>"]
    [episode] = play(chat, scripted(chat, *turns), rows=rows, tools=[double])
    [sequence] = episode.sequences
    assert [message["content"] for message in episode.messages[2:]] == ["42", "Done"]
    assert sampled_text(chat, sequence) == "".join(turns)


def test_a_resumed_run_sees_another_prefix_and_a_long_one_is_skipped():
    chat = published("qwen2_5")
    prompts = [[QUESTION], [QUESTION, begun("a")], [QUESTION, begun("b")]]
    assert len({dataset(chat, prompt).digest.hexdigest() for prompt in prompts}) == 3
    rows = dataset(chat, [QUESTION, begun("a" * 4000)], prompts[1])
    assert [prompt.row for prompt in rows.in_order()] == [1]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([begun("a")], "must follow one of the user"),
        ([QUESTION, begun("a"), begun("b")], "must follow one of the user"),
        ([QUESTION, begun("") | {"tool_calls": [{"name": "f"}]}], "no tool call"),
        ([QUESTION, begun([{"type": "image", "path": "a.png"}])], "no tool call or image"),
        ([QUESTION, begun("", ["a"])], "reasoning is a text"),
        ([QUESTION, begun("<think>Hm")], "closes the reasoning in the prompt"),
    ],
)
def test_a_prefix_that_cannot_be_continued_is_found_before_it_is_drawn(prompt, message):
    chat = published("qwen3", template_args={"enable_thinking": False})
    with pytest.raises(ConfigError, match=f"row 1 of .*{message}"):
        dataset(chat, [QUESTION, begun("Fine")], prompt)


def test_sft_refuses_a_prefix():
    task = Task([{"prompt": [QUESTION, begun("It")], "completion": " will"}])
    split = Split.open(task, "task", held_out=False, with_answers=True)
    with pytest.raises(ConfigError, match=r"row 0 of .* put it into the completion"):
        DemonstrationDataset(split, 0, published("qwen2_5"), 100, max_context=200)
