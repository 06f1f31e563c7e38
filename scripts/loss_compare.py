"""Guard a config's arithmetic: train a few small steps, and compare the losses with a file's.

    python scripts/loss_compare.py --config NAME --dump-folder OUT \\
        --import-result FILE --assert-equal

Other flags go to the config, as in --trainer.lr 2e-6. On a CPU it runs the torch-fp64 kernels,
whose results are the same on every x86-64 processor.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from random_models import SMALL_QWEN3, save_model
from small_run import shrunk

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.config.registry import load_config


def train(name: str, flags: list[str], model: Path | None, dump_folder: Path) -> dict[int, float]:
    config = apply_flags(load_config(name), flags, "loss_compare.py", "", ())
    dump_folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{config.name}-", dir=dump_folder))
    config = shrunk(config, model or save_model(folder / "random-model", SMALL_QWEN3))
    config.out, config.generator.replicas = folder / "run", 1  # their number changes no sample
    if config.device == "cpu" or not torch.cuda.is_available():
        config.device, config.kernels = "cpu", "torch-fp64"
    with rlmesh.Experiment(config) as run:
        losses = [metrics["loss"] for metrics in run.train().metrics]
    return {
        step: float("nan") if loss is None else loss for step, loss in enumerate(losses, start=1)
    }


def read_losses(file: Path) -> dict[int, float]:
    try:
        lines = [line.split() for line in file.read_text().splitlines() if not line.startswith("#")]
        return {int(step): float(loss) for step, loss in filter(None, lines)}
    except (OSError, ValueError) as error:
        raise rlmesh.ConfigError(f'{file} must hold lines of "step loss": {error}') from None


def first_difference(expected: dict[int, float], found: dict[int, float]) -> str | None:
    for step in sorted(expected | found):
        if expected.get(step) != found.get(step):
            return f"step {step} differs: expected {expected.get(step)!r}, got {found.get(step)!r}"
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
    parser.add_argument("--import-result", type=Path, help="the losses to compare with")
    parser.add_argument("--export-result", type=Path, help="where to write the losses")
    parser.add_argument("--assert-equal", action="store_true", help="exit with 1 if they differ")
    options, flags = parser.parse_known_args()
    if options.assert_equal and not options.import_result:
        parser.error("--assert-equal needs --import-result")
    try:
        expected = options.import_result and read_losses(options.import_result)
        losses = train(options.config, flags, options.hf_assets_path, options.dump_folder)
    except (rlmesh.ConfigError, rlmesh.RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, rlmesh.ConfigError) else 1

    text = "".join(f"{step} {loss!r}\n" for step, loss in losses.items())
    print(text, end="")
    if options.export_result:
        options.export_result.parent.mkdir(parents=True, exist_ok=True)
        options.export_result.write_text(text)
    if expected is None:
        return 0
    difference = first_difference(expected, losses)
    print(difference or f"The losses equal those in {options.import_result}.")
    return int(options.assert_equal and difference is not None)


if __name__ == "__main__":
    sys.exit(main())
