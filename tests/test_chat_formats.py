"""Each published chat format is written and read as its own, or is refused with the cause."""

import json
import re
from datetime import date
from pathlib import Path

import pytest

from rlmesh import ConfigError
from rlmesh.chat.format import ChatFormat
from rlmesh.chat.messages import as_messages
from rlmesh.config.schema import ChatConfig
from rlmesh.rollout.tools import Tools
from tests.chat_formats import TEMPLATES, named_renderer, published, renderer_names, tokenizer_with


def weather(city: str, days: int) -> str:
    """Look up the forecast."""


TOOLS = Tools([weather]).schemas
ARGUMENTS = {"city": "Oslo", "days": 3}
QUESTION = {"role": "user", "content": "Will it rain?"}
AGAIN = {"role": "user", "content": "And tomorrow?"}
CALL = {"id": "functions.weather:0", "type": "function"}
CALL |= {"function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Sleet at noon"}
REASONING = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Clouds are low.")
UNREADABLE = ("muse",)
UNREADABLE_CALLS = ("deepseekv4", "lfm2", "olmo3_instruct")
HERMES_CALL = f"<tool_call>{json.dumps(CALL['function'])}</tool_call>"


def encode(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def as_transformers_writes(chat, name, messages, tools=None, prompts=True):
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return chat.tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=prompts, tokenize=False
    )


def until_its_end(chat, ids):
    """The ids that would have been sampled."""
    ends = [n for n, token in enumerate(ids) if token in chat.end_tokens]
    return ids[: ends[0] + 1] if ends else ids


def turn_of(chat, write, answer):
    """The ids with which a model of this format gives `answer`, reasoning first if it can."""
    prompt = write([QUESTION], True)
    whole = write([QUESTION, answer | REASONING], False)
    if not whole.startswith(prompt):
        whole = write([QUESTION, answer], False)
    if whole.startswith(prompt):
        return until_its_end(chat, encode(chat, whole.removeprefix(prompt)))
    # The history lacks the end of the prompt: reasoning that it has opened, or an empty block.
    header = re.sub(r"(<think>|<\|channel>)[^<]*(<channel\|>)?$", "", prompt)
    assert whole.startswith(header)
    reasoning = "Clouds are low.\n</think>\n\n" * prompt.rstrip().endswith("<think>")
    return until_its_end(chat, encode(chat, reasoning + whole.removeprefix(header)))


def check_an_answer(chat, write):
    prompt = chat.render([QUESTION])
    sampled = turn_of(chat, write, {"role": "assistant", "content": "It will."})
    message, calls = chat.parse(prompt, sampled, ())
    has_reasoning = "Clouds" in chat.tokenizer.decode(sampled)
    assert (message["content"].strip(), calls) == ("It will.", [])
    assert message.get("reasoning_content", "").strip() == "Clouds are low." * has_reasoning

    following = chat.follow(prompt, sampled, [QUESTION, message], [AGAIN], ())
    text = chat.tokenizer.decode(following)
    expected = write([QUESTION, message, AGAIN], True)
    assert text.partition(AGAIN["content"])[2] == expected.partition(AGAIN["content"])[2]
    assert text.count("It will.") == text.count(AGAIN["content"]) == 1
    if "Clouds" in text or not has_reasoning:
        assert following[: len(prompt + sampled)] == prompt + sampled
    else:
        assert squeezed(text) == squeezed(expected)


def check_a_call(chat, write):
    prompt = chat.render([QUESTION], TOOLS)
    assert "Look up the forecast." in chat.tokenizer.decode(prompt)
    if chat.uses_own_tool_protocol:
        opened = "Hm.</think>" * chat.tokenizer.decode(prompt).rstrip().endswith("<think>")
        sampled = [*encode(chat, opened + HERMES_CALL), chat.end_tokens[-1]]
    else:
        assert chat.tokenizer.decode(prompt) == write([QUESTION], True)
        sampled = turn_of(chat, write, CALLING)
        if sampled[-1] not in chat.end_tokens:  # GLM's turn ends with the next one's first token
            sampled += encode(chat, "<|observation|>")
    message, calls = chat.parse(prompt, sampled, (), TOOLS)
    assert [(call.name, call.arguments) for call in calls] == [("weather", ARGUMENTS)]
    assert not message["content"].strip()

    following = chat.follow(prompt, sampled, [QUESTION, message], [RESULT], TOOLS)
    text = chat.tokenizer.decode(following)
    assert text.count("Sleet at noon") == text.count("Oslo") == 1
    if not chat.uses_own_tool_protocol:
        reasoning = REASONING if "reasoning_content" in message else {}
        expected = write([QUESTION, CALLING | reasoning, RESULT], True)
        if "Laguna" in type(getattr(chat._writer, "renderer", None)).__name__:
            text, expected = squeezed(text), squeezed(expected)  # its bridge omits a line break
        assert text.partition("Oslo")[2] == expected.partition("Oslo")[2]
    if "Clouds" in text or "reasoning_content" not in message:
        assert following[: len(prompt + sampled)] == prompt + sampled


def squeezed(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_published_template_makes_the_round_trip_or_is_refused(name):
    if name.startswith(UNREADABLE):
        with pytest.raises(ConfigError, match=r"writes an answer as .* set chat\.renderer"):
            published(name)
        return
    chat = published(name, date=date.today().isoformat())

    def write(messages, prompts, tools=None):
        return as_transformers_writes(chat, name, messages, tools, prompts)

    assert chat.render([QUESTION]) == encode(chat, write([QUESTION], True))
    check_an_answer(chat, write)
    if name.startswith(UNREADABLE_CALLS) and not chat.uses_own_tool_protocol:
        with pytest.raises(ValueError, match=r"format of .* tool calls.* set chat\.renderer"):
            chat.check([QUESTION], TOOLS)
        chat = published(name, renderer="default")
    chat.check([QUESTION], TOOLS)
    check_a_call(chat, lambda messages, prompts: write(messages, prompts, TOOLS))


@pytest.mark.parametrize("name", renderer_names())
def test_a_named_renderer_makes_the_round_trip(name):
    chat = named_renderer(name)

    def write(messages, prompts, tools=None):
        ids = chat._writer.renderer.render_ids(messages, tools=tools, add_generation_prompt=prompts)
        return chat.tokenizer.decode(ids)

    check_an_answer(chat, write)
    if name in ("deepseek-r1", "deepseek-v3"):
        with pytest.raises(ValueError, match="leaves out the tools"):
            chat.check([QUESTION], TOOLS)
        return
    chat.check([QUESTION], TOOLS)
    check_a_call(chat, lambda messages, prompts: write(messages, prompts, TOOLS))


def read(chat, text, tools=()):
    message, calls = chat.parse(chat.render([QUESTION], tools), encode(chat, text), (), tools)
    calls = [(call.name, call.arguments) for call in calls]
    return message.get("reasoning_content"), message["content"], calls


CALLED = [("weather", ARGUMENTS)]
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Oslo", "days": 3}}'
PERSON = '{"name": "Ada", "born": 1815}'


@pytest.mark.parametrize(
    ("name", "text", "tools", "expected"),
    [
        ("deepseek_r1_distill", "Hm.</think>\n\nYes", (), ("Hm.", "Yes", [])),
        ("deepseek_r1_distill", "Hm, and so", (), ("Hm, and so", "", [])),
        ("olmo3_think", "Hm.</think>Yes<EOS>", (), ("Hm.", "Yes", [])),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\nYes<|im_end|>", (), ("Hm.", "Yes", [])),
        ("qwen2_5", "    return 1\n<|im_end|>", (), (None, "    return 1\n", [])),
        ("qwen2_5", "    return 1\n<|im_end|>", TOOLS, (None, "    return 1\n", [])),
        ("llama3", "    return 1\n<|eot_id|>", (), (None, "    return 1\n", [])),
        ("llama3_2", "    return 1\n<|eot_id|>", (), (None, "    return 1\n", [])),
        ("llama3_1", f"{LLAMA_CALL}<|eot_id|>", (), (None, LLAMA_CALL, [])),
        ("llama3_1", f"{PERSON}<|eot_id|>", TOOLS, (None, PERSON, [])),
        ("llama3_2", f"{LLAMA_CALL}<|eot_id|>", TOOLS, (None, "", CALLED)),
        ("llama3_2", f"<|python_tag|>{LLAMA_CALL}<|eom_id|>", TOOLS, (None, "", CALLED)),
        ("qwen3", f"Use {HERMES_CALL} so<|im_end|>", (), (None, f"Use {HERMES_CALL} so", [])),
        ("qwen3", f"<think>{HERMES_CALL}</think>No", TOOLS, (HERMES_CALL, "No", [])),
        ("qwen3", f"<tool_call>{'9' * 5000}</tool_call>", TOOLS, (None, "", [(None, None)])),
        ("qwen3", f"<tool_call>{'[' * 5000}</tool_call>", TOOLS, (None, "", [(None, None)])),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_turn_is_read_as_its_model_means_it(name, text, tools, expected):
    assert read(published(name), text, tools) == expected


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>Yes<|return|>"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
TO_WEATHER = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
HARMONY_CALL = f'{TO_WEATHER}{{"city":"Oslo","days":3}}<|call|>'


@pytest.fixture(scope="module")
def harmony():
    return published("gptoss", date="2021-03-09")


@pytest.mark.parametrize(
    ("text", "tools", "expected"),
    [
        (ANALYSIS + FINAL, (), ("Hm.", "Yes", [])),
        (ANALYSIS + PREAMBLE + FINAL, (), ("Hm.", "Yes", [])),
        (ANALYSIS.removesuffix("<|start|>assistant") + FINAL, (), ("Hm.", "Yes", [])),
        ("<|channel|>analysis<|message|>Hm, and<|channel|> so", (), ("Hm, and so", "", [])),
        (ANALYSIS + PREAMBLE + HARMONY_CALL, TOOLS, ("Hm.", "Wait.", CALLED)),
        (f"{ANALYSIS}{TO_WEATHER}{{}}<|call|>", (), ("Hm.", "{}", [])),
        (f"{TO_WEATHER}{{'city<|call|>", TOOLS, (None, "", [("weather", "{'city")])),
        (f"{TO_WEATHER}{{}}", TOOLS, (None, "", [(None, None)])),
        ("<|channel|>analysis to=python<|message|>a<|call|>", TOOLS, (None, "", [("python", "a")])),
        (f"{ANALYSIS}<|end|><|start|>user{FINAL}", (), ("Hm.", "", [])),
    ],
    ids=range(10),
)
def test_harmonys_channels_are_reasoning_an_answer_and_a_call(harmony, text, tools, expected):
    assert read(harmony, text, tools) == expected


def test_a_harmony_episode_keeps_its_sampled_ids_through_calls_until_an_answer(harmony):
    decode = harmony.tokenizer.decode
    assert {decode([id_]) for id_ in harmony.end_tokens} == {"<|return|>", "<|call|>", "<EOS>"}
    messages = [QUESTION]
    prompt = harmony.render(messages, TOOLS)
    for turn in (ANALYSIS + PREAMBLE + HARMONY_CALL, HARMONY_CALL, ANALYSIS + HARMONY_CALL):
        sampled = encode(harmony, turn)
        messages.append(harmony.parse(prompt, sampled, (), TOOLS)[0])
        following = harmony.follow(prompt, sampled, messages, [RESULT], TOOLS)
        assert following == prompt + sampled + encode(
            harmony,
            "<|start|>functions.weather to=assistant<|channel|>commentary"
            '<|message|>"Sleet at noon"<|end|><|start|>assistant',
        )
        messages.append(RESULT)
        prompt = following

    # An answer makes the template drop all reasoning, and a prompt never holds <|return|>.
    for turn in (ANALYSIS + FINAL, FINAL):
        sampled = encode(harmony, turn)
        messages.append(harmony.parse(prompt, sampled, (), TOOLS)[0])
        prompt = harmony.follow(prompt, sampled, messages, [AGAIN], TOOLS)
        messages.append(AGAIN)
        assert prompt == harmony.render(messages, TOOLS)
        assert decode(prompt).endswith(
            "<|message|>Yes<|end|><|start|>user<|message|>And tomorrow?<|end|><|start|>assistant"
        )
        assert "Hm." not in decode(prompt)


def test_a_completion_loses_special_tokens_and_keeps_text_that_spells_one():
    chat = published("smollm2")
    spelled = [token for character in "<BOS>" for token in encode(chat, character)]
    sampled = [*encode(chat, "a<BOS>b"), *spelled]
    assert chat.parse(chat.render([QUESTION]), sampled, ())[0]["content"] == "ab<BOS>"


def test_a_template_that_only_asks_for_a_call_syntax_is_read_in_it():
    template = (
        "{% if tools %}Write <|tool_call|> and a list to use {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|role|>{{ m.role }}: {{ m.content }}<EOS>{% endfor %}"
        "{% if add_generation_prompt %}<|role|>assistant: {% endif %}"
    )
    tokenizer = tokenizer_with(["<|role|>", "<|tool_call|>"], template=template)
    chat = ChatFormat(tokenizer, ChatConfig(), Path("none"))
    call = f"<|tool_call|>{json.dumps([CALL['function']])}"
    assert read(chat, f"{call}<EOS>", TOOLS) == (None, "", CALLED)
    assert call in tokenizer.decode(chat.render([QUESTION, CALLING, RESULT], TOOLS))


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "llama3_2", "glm5", "gptoss", "gemma4", "smollm2"]
)
def test_a_history_in_openais_form_is_the_same_prompt(name):
    chat = published(name)
    function = CALL["function"] | {"arguments": json.dumps(ARGUMENTS)}
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL | {"function": function}]}
    result = {key: value for key, value in RESULT.items() if key != "name"}
    messages = as_messages([QUESTION, calling, result], None, "here")
    assert chat.render(messages, TOOLS) == chat.render([QUESTION, CALLING, RESULT], TOOLS)
    function["arguments"] = '{"city": Os'
    assert "Os" in chat.tokenizer.decode(chat.render(messages, TOOLS))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1", "gptoss", "phi4"])
def test_a_developer_message_reaches_the_model_as_a_system_message(name):
    chat = published(name)
    messages = as_messages([{"role": "developer", "content": "Be dry."}, QUESTION], "Hi.", "here")
    system = {"role": "system", "content": "Hi.\n\nBe dry."}
    assert chat.render(messages) == chat.render([system, QUESTION])
    assert "Be dry." in chat.tokenizer.decode(chat.render(messages))


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("phi4", [QUESTION, CALLING, RESULT], "leaves out its tool message"),
        ("gptoss", [QUESTION, {"role": "system", "content": "Late"}, AGAIN], "its system message"),
        ("gemma", [{"role": "system", "content": "Rules"}, QUESTION], "System role not supported"),
    ],
)
def test_a_message_that_the_template_would_lose_is_refused(name, messages, cause):
    with pytest.raises(Exception, match=cause):
        published(name).check(messages)


@pytest.mark.parametrize(("name", "text"), [("llama3_2", "09 Mar 2021"), ("gptoss", "2021-03-09")])
def test_a_template_writes_the_runs_date(name, text):
    chat = published(name, date="2021-03-09")
    assert text in chat.tokenizer.decode(chat.render([QUESTION]))


def test_qwen3_without_thinking_keeps_a_conversation_in_one_sequence():
    chat = published("qwen3", template_args={"enable_thinking": False})
    messages = [QUESTION]
    prompt = chat.render(messages)
    for _ in range(2):
        sampled = encode(chat, "Yes<|im_end|>")
        messages.append(chat.parse(prompt, sampled, ())[0])
        following = chat.follow(prompt, sampled, messages, [AGAIN], ())
        assert chat.tokenizer.decode(following) == chat.tokenizer.decode(prompt + sampled) + (
            "\n<|im_start|>user\nAnd tomorrow?<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        messages.append(AGAIN)
        prompt = following
