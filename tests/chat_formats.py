"""Published chat formats, each with a tokenizer that has its markup and a token for each byte."""

import re
from importlib.util import find_spec
from pathlib import Path

import transformers
from renderers import base, config_from_name, create_renderer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig

TEMPLATES = {
    file.stem: file.read_text()
    for file in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
}
_SPECIAL = re.compile(
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\s<>\uff5c]+\uff5c>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>|</s>"
)
_PLAIN = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|\uff5cDSML\uff5c")


def _renderer_tokens(name):
    """The tokens that a renderer asks its tokenizer for."""
    asked = set()

    class Recording(transformers.PreTrainedTokenizerFast):
        def convert_tokens_to_ids(self, token):
            asked.add(token)
            return len(asked)

        def encode(self, text, **_):
            return [self.convert_tokens_to_ids(text)]

    core = Tokenizer(models.BPE())
    create_renderer(Recording(tokenizer_object=core), config_from_name(name))
    return {token for token in asked if token and len(token) > 3 and not token.isalpha()}


# What the publishers' tokenizers have although a template never writes it, by a token that it does.
_UNWRITTEN = {
    "<|im_start|>": "<|endoftext|> <think> </think>",
    "<|start_header_id|>": "<|eom_id|> <|python_tag|> <|end_of_text|>",
    "<|channel|>": "<|constrain|>",
    "<|observation|>": "<|endoftext|> [gMASK] <sop>",
    "<|turn>": "<|channel> <channel|> <|tool_response> <tool_response|> <|image> <image|> "
    "<|image|> <|think|> <bos> <eos>",
    "</assistant>": " ".join(_renderer_tokens("laguna-xs.2")),
    "<|message_model|>": " ".join(_renderer_tokens("inkling")),
}


def tokenizer_with(special, plain=(), template=None, normalized=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<BOS>", "<EOS>", *special])
    core.add_tokens([AddedToken(token, normalized=normalized) for token in plain])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<BOS>", eos_token="<EOS>", chat_template=template
    )


def published(name, **settings):
    """The format of a template that TRL ships. A vision model's takes lists of parts."""
    source = TEMPLATES[name]
    unwritten = " ".join(more for token, more in _UNWRITTEN.items() if token in source).split()
    plain = {*_PLAIN.findall(source), *filter(_PLAIN.fullmatch, unwritten)}
    special = {*_SPECIAL.findall(source), *unwritten} - plain
    tokenizer = tokenizer_with(sorted(special), sorted(plain), source)
    takes_images = name.startswith(("idefics", "llava", "smolvlm"))
    return ChatFormat(tokenizer, ChatConfig(**settings), Path("none"), takes_images)


def renderer_names():
    """Without gpt-oss's, which downloads its vocabulary."""
    base._populate_registry()
    return sorted(base.RENDERER_REGISTRY.keys() - {"default", "gpt-oss"})


def named_renderer(name):
    tokens = _renderer_tokens(name)
    plain = {token for token in tokens if _PLAIN.fullmatch(token)}
    tokenizer = tokenizer_with(sorted(tokens - plain), sorted(plain))
    return ChatFormat(tokenizer, ChatConfig(renderer=name), Path("none"))
