"""Guard a config's arithmetic: train a few small steps, and compare the results with a file's.

    python scripts/loss_compare.py --config NAME --dump-folder OUT \\
        --import-result FILE --assert-equal

A file has a line for each step: its number, its loss, its gradient's norm and a digest of the fp32
weights after it. A file whose lines end after the loss holds the run to the losses alone.

Other flags go to the config, as in --trainer.lr 2e-6. On a CPU it runs the torch-fp64 kernels,
whose results are the same on every x86-64 processor.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from random_models import SMALL_QWEN3, save_model
from small_run import shrunk

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.config.registry import load_config


class StepResult(NamedTuple):
    """A None is left out of the comparison."""

    loss: float
    grad_norm: float | None = None
    weights: str | None = None


def train(
    name: str, flags: list[str], model: Path | None, dump_folder: Path
) -> dict[int, StepResult]:
    config = apply_flags(load_config(name), flags, "loss_compare.py", "", ())
    dump_folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{config.name}-", dir=dump_folder))
    config = shrunk(config, model or save_model(folder / "random-model", SMALL_QWEN3))
    config.out = folder / "run"
    config.generator.replicas = 1  # their number changes no sample
    config.checkpoint_every = 0
    if config.device == "cpu" or not torch.cuda.is_available():
        config.device = "cpu"
        config.kernels = "torch-fp64"
    results = {}
    with rlmesh.Experiment(config) as run:
        for step in range(1, config.steps + 1):
            [metrics] = run.train(steps=1).metrics
            results[step] = StepResult(
                loss=float("nan") if metrics["loss"] is None else metrics["loss"],
                grad_norm=float("nan") if metrics["grad_norm"] is None else metrics["grad_norm"],
                weights=str(metrics["weights_digest"]),
            )
    return results


def read_results(file: Path) -> dict[int, StepResult]:
    results = {}
    try:
        for line in file.read_text(encoding="utf-8-sig").splitlines():
            if line.strip() and not line.startswith("#"):
                step, loss, *rest = line.split()
                results[int(step)] = StepResult(float(loss))
                if rest:
                    grad_norm, weights = rest
                    results[int(step)] = StepResult(float(loss), float(grad_norm), weights)
    except (OSError, ValueError) as error:
        raise rlmesh.ConfigError(
            f'{file} must hold lines of "step loss grad_norm weights" or "step loss": {error}'
        ) from None
    return results


def first_difference(expected: dict[int, StepResult], found: dict[int, StepResult]) -> str | None:
    for step in sorted(expected | found):
        if step not in expected or step not in found:
            return f"step {step} differs: only the {'run' if step in found else 'file'} has it"
        for name, wanted, got in zip(StepResult._fields, expected[step], found[step], strict=True):
            if wanted is not None and wanted != got:
                return f"step {step} differs in its {name}: expected {wanted!r}, got {got!r}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", required=True, help="NAME or FILE.py:FUNCTION")
    parser.add_argument("--dump-folder", type=Path, required=True, help="gets the run's folder")
    parser.add_argument(
        "--hf-assets-path", type=Path, help="a model folder; else a small random Qwen3"
    )
    parser.add_argument("--import-result", type=Path, help="the results to compare with")
    parser.add_argument("--export-result", type=Path, help="where to write the results")
    parser.add_argument("--assert-equal", action="store_true", help="exit with 1 if they differ")
    options, flags = parser.parse_known_args()
    if options.assert_equal and not options.import_result:
        parser.error("--assert-equal needs --import-result")
    try:
        expected = options.import_result and read_results(options.import_result)
        results = train(options.config, flags, options.hf_assets_path, options.dump_folder)
    except (rlmesh.ConfigError, rlmesh.RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, rlmesh.ConfigError) else 1

    text = "".join(
        f"{step} {loss!r} {grad_norm!r} {weights}\n"
        for step, (loss, grad_norm, weights) in results.items()
    )
    print(text, end="")
    if options.export_result:
        options.export_result.parent.mkdir(parents=True, exist_ok=True)
        options.export_result.write_text(text)
    if expected is None:
        return 0
    difference = first_difference(expected, results)
    is_whole = all(result.weights is not None for result in expected.values())
    compared = "losses, gradient norms and weights" if is_whole else "losses"
    print(difference or f"The {compared} equal those in {options.import_result}.")
    return int(options.assert_equal and difference is not None)


if __name__ == "__main__":
    sys.exit(main())
