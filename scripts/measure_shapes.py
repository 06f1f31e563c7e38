"""Train smolvlm_shapes, and score its held-out questions with their own images and with others'.

python scripts/measure_shapes.py [flags for rlmesh.train]
"""

import random
import sys
from statistics import fmean
from typing import Any

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.configs.shapes import right_count, smolvlm_shapes


def main() -> None:
    config = apply_flags(smolvlm_shapes(), sys.argv[1:], "measure_shapes.py", __doc__, ())
    rows: list[Any] = config.task.eval_data
    shuffled_images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    with rlmesh.Experiment(config) as run:
        training = run.train()
        answers = [
            run.sample(row["prompt"], images=image, temperature=0).completion
            for row, image in zip(rows, shuffled_images, strict=True)
        ]
    shuffled = fmean(map(right_count, answers, (row["answer"] for row in rows)))
    before, *_, after = (evaluation.reward for evaluation in training.evaluations)
    gap = max(line["logprob_gap"] or 0.0 for line in training.metrics)
    print(f"held out: {before} -> {after}; shuffled: {shuffled}; largest logprob_gap {gap}")


if __name__ == "__main__":
    main()
