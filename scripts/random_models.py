"""Random models in Hugging Face folders, with the same weights on every machine."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

START, END = 256, 257  # after one token for each byte, and before <|turn|>
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": 320,  # more rows than the tokenizer has tokens
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
SMALL_QWEN3 = SMALL | {"model_type": "qwen3", "head_dim": 32, "num_attention_heads": 8}
SMALL_QWEN3_MOE = SMALL_QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
# The published shapes.
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-0.6B": _QWEN3 | dict(zip(_SIZES, (28, 1024, 3072, 16), strict=True)),
    "Qwen/Qwen3-1.7B": _QWEN3 | dict(zip(_SIZES, (28, 2048, 6144, 16), strict=True)),
    "Qwen/Qwen3-4B": _QWEN3 | dict(zip(_SIZES, (36, 2560, 9728, 32), strict=True)),
    "Qwen/Qwen3-8B": _QWEN3
    | dict(zip(_SIZES, (36, 4096, 12288, 32), strict=True))
    | {"tie_word_embeddings": False},
    "Qwen/Qwen3-30B-A3B": _QWEN3
    | dict(zip(_SIZES, (48, 2048, 6144, 32), strict=True))
    | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "tie_word_embeddings": False}
    | {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def save_tokenizer(
    folder: Path, template: str | None = TEMPLATE, extra_tokens: Sequence[str] = (), size: int = 0
) -> None:
    """A token for each byte, and fillers up to `size`. Like Llama's, it adds the start token."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|start|>", "<|end|>", "<|turn|>"]
    words += [f"<{id_}>" for id_ in range(len(words), size)]
    core = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>", "<|turn|>", *extra_tokens])
    core.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|start|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    ).save_pretrained(folder)


def save_model(
    folder: Path, shape: dict[str, Any], num_token_ids: int = 0, file_size: str = "5GB"
) -> Path:
    config = transformers.AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()

    def fill(name: str) -> None:
        parameter = model.get_parameter(name)
        # Uniform, as normal noise goes through a logarithm, which processors round differently.
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(parameter.shape, np.float32)
        # Norms at 1 and biases at 0 would hide their misuse.
        spread = 0.2 if parameter.dim() == 1 else config.initializer_range
        parameter.data.copy_(
            torch.from_numpy(noise).sub_(0.5).mul_(spread * 12**0.5).add_("norm" in name)
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, dict(model.named_parameters())))
    model.save_pretrained(folder, max_shard_size=file_size)
    save_tokenizer(folder, size=num_token_ids)
    return folder
