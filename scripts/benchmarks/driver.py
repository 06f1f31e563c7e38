"""What a very large batch costs the driver: bytes sent, memory held and stalls of its loop."""

import shutil
from pathlib import Path

from random_models import SMALL_QWEN3, save_model

from benchmarks.bench import Bench
from benchmarks.synthetic import VOCAB_SIZE, DriverLoad
from benchmarks.work import Work, text_checksum

_SMALL = Work(16, 16, 256, 16_128)  # 2^22 tokens
_LARGE = _SMALL._replace(prompts=160)
_STEPS = 3
_MOST_SENT = 1.1
_MOST_BYTES_A_TOKEN = 24
_LONGEST_STALL_S = 0.5


def driver(bench: Bench) -> None:
    """Every episode is logged, and every one is trained on."""
    shape = SMALL_QWEN3 | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": _SMALL.context}
    model = save_model(Path(bench.folder()), shape, VOCAB_SIZE)
    for work, dp, kl in [(_SMALL, 1, 0), (_SMALL, 4, 0), (_LARGE, 4, 0), (_LARGE, 2, 0.01)]:
        out = Path(bench.folder())
        config = work.config(model, out)
        config.device = "cpu"
        config.trainer.dp = dp
        config.algorithm.kl = kl
        config.task.reward = text_checksum
        with bench.start("rlmesh", "synthetic.Run", config) as run:
            load = run.call("run", _STEPS)
        shutil.rmtree(out)
        _report(bench, f"{work}, DP {dp}{', a KL term' if kl else ''}", work, bool(kl), load)


def _report(bench: Bench, label: str, work: Work, has_kl: bool, load: DriverLoad) -> None:
    """A batch is an id and a log-prob for each token, and with a KL term a second log-prob."""
    num_tokens = work.prompts * work.samples * work.context
    batch_bytes = (12 if has_kl else 8) * num_tokens
    sent = load.sent_bytes / batch_bytes
    figures = f"{load.sent_bytes / 1e6:.0f} MB | {batch_bytes / 1e6:.0f} MB"
    target = f"{_MOST_SENT}x"
    bench.report(f"{label}: sent", "the batch", figures, f"{sent:.2f}x", target, sent <= _MOST_SENT)

    held = load.held_bytes / num_tokens
    figures = f"{load.held_bytes / 1e6:.0f} MB | {num_tokens:,}"
    bench.report(
        f"{label}: the driver's memory", "its tokens", figures, f"{held:.1f} bytes each",
        str(_MOST_BYTES_A_TOKEN), held < _MOST_BYTES_A_TOKEN,
    )  # fmt: skip

    figures = f"{load.stall_s:.2f} s | {load.step_s:.1f} s"
    bench.report(
        f"{label}: the longest stall", "a step", figures, f"{load.stall_s:.2f} s",
        f"{_LONGEST_STALL_S} s", load.stall_s < _LONGEST_STALL_S,
    )  # fmt: skip
