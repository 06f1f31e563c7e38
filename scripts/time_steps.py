"""Time whole GRPO steps on a published shape, with random weights. It needs no network.

    python scripts/time_steps.py [--model Qwen/Qwen3-4B] [--layers N] [flags of rlmesh.train]

The run is in exact mode, so a gap would end it. Step 1 compiles the kernels, and is left out.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch
from benchmarks.work import Work
from random_models import SHAPES, save_model

import rlmesh
from rlmesh.config.flags import apply_flags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=SHAPES, default="Qwen/Qwen3-0.6B")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    options, flags = parser.parse_known_args()
    shape = dict(SHAPES[options.model])
    if options.layers:
        shape["num_hidden_layers"] = options.layers

    work = Work(32, 8, options.prompt_tokens, 512)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        config = work.config(model, Path(scratch, "run"))
        config.steps = 4
        config.rollout.max_context = None
        config = apply_flags(config, flags, "time_steps.py", "", ())
        save_model(model, shape, num_token_ids=shape["vocab_size"])
        with rlmesh.Experiment(config) as run:
            metrics = run.train().metrics
            # The allocators keep what they once needed, so this is close to the peak.
            for gpu in range(torch.cuda.device_count()):
                in_use = torch.cuda.device_memory_used(gpu) / 2**30
                print(f"{f'GiB in use on GPU {gpu}':<28}{in_use:>12.1f}")
    for key in metrics[0]:
        if "second" in key or key == "sampled_tokens":
            print(f"{key:<28}{statistics.median(line[key] or 0 for line in metrics[1:]):>12.3f}")
    print(f"{'logprob_gap':<28}{[line['logprob_gap'] for line in metrics]}")


if __name__ == "__main__":
    main()
