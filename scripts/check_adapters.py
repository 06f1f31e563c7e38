"""Run TRL's, open-r1's and verl's reward functions through the adapters, and compare the values.

    python scripts/check_adapters.py --trl DIR --open-r1 DIR --verl DIR

Each DIR is a checkout, whose code this runs. Every function scores the same groups twice: called
directly, with its framework's arguments, and unchanged through its adapter in a worker process.
The exit status is 1 if any value differs.
"""

import argparse
import ast
import asyncio
import importlib
import inspect
import re
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from trl import rewards as trl_rewards

from rlmesh import Episode, Task
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.rewards import from_trl, from_verl
from rlmesh.rollout.split import Split
from rlmesh.rollout.trial import Trial
from rlmesh.workers.pool import Pool

Function = Callable[..., Any]
Named = Iterator[tuple[str, Function]]

REASONED = "<think>\nFirst, halve it.\nStep 2: add 0.\n</think>\n<answer>\n$\\boxed{18}$\n</answer>"
GROUP = [
    REASONED,
    "<think>Half of 36.</think><answer>18</answer>",
    "<think>It is half.</think> #### 18",
    "<think>\nTry it.\n</think>\n<answer>\n```python\nprint(18)\n```\n</answer>",
    "<reasoning>\nHalf.\n</reasoning>\n<answer>\n18\n</answer>\n",
    "So it is $\\boxed{\\frac{36}{2}}$, *yes*.\nAnswer: 18",
    "It is it is it is it is it is \\boxed{17}. #### 17",
    "",
]
QUESTION = "What is half of 36?"
MESSAGES = [{"role": "user", "content": QUESTION}]
TRUTH_COLUMNS = ("solution", "answer", "ground_truth", "reference_answer")
TRUTHS = ("18", "$18$", "yes")  # the last is no mathematics, for which some functions give None
# The other imports of those files are for training, and need packages that the rewards do not.
IMPORTS = {"asyncio", "functools", "json", "latex2sympy2_extended", "math", "math_verify"}
IMPORTS |= {"re", "typing"}


def definitions(source: str, file: Path) -> dict[str, Any]:
    """Run a file's definitions of functions, and the imports that rewards need."""
    namespace: dict[str, Any] = {"__name__": file.stem}
    for node in ast.parse(source).body:
        module = node.names[0].name if isinstance(node, ast.Import) else getattr(node, "module", "")
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if module in IMPORTS or is_function:
            postponed = ast.parse("from __future__ import annotations").body
            tree = ast.Module([*postponed, node], [])
            try:
                exec(compile(tree, file, "exec"), namespace)
            except NameError:  # in a decorator or a default, of a function that is no reward
                continue
    return namespace


def rewards_in(source: str, file: Path) -> Named:
    """Yield the functions of a source that take TRL's arguments."""
    for name, value in definitions(source, file).items():
        names = inspect.signature(value).parameters if inspect.isfunction(value) else {}
        if "kwargs" in names and {"completions", "completion_ids"} & set(names):
            yield f"{file.name} {name}", value


def trl_functions(checkout: Path) -> Named:
    """Yield the installed TRL's rewards, and those of a checkout's docs and examples."""
    for function in (
        trl_rewards.accuracy_reward,
        trl_rewards.reasoning_accuracy_reward,
        trl_rewards.think_format_reward,
        trl_rewards.get_cosine_scaled_reward(max_len=64),
        trl_rewards.get_repetition_penalty_reward(),
        trl_rewards.get_soft_overlong_punishment(64, 56),
    ):
        yield f"trl.rewards {function.__name__}", function
    for file in sorted((checkout / "docs" / "source").glob("*.md")):
        for block in re.findall(r"(?s)```python\n(.*?)```", file.read_text()):
            # A function may stand among fragments that are no Python.
            for piece in re.findall(r"(?m)^(?:async )?def .*\n(?:(?:[ )].*)?\n)+", block):
                if "completion" in piece.partition(":\n")[0]:
                    yield from rewards_in(f"import asyncio\nimport re\n{piece}", file)
    for file in sorted((checkout / "examples").rglob("*.py")):
        yield from rewards_in(file.read_text(), file)


def open_r1_functions(checkout: Path) -> Named:
    """Yield open-r1's rewards, some of which its factories make."""
    file = checkout / "src" / "open_r1" / "rewards.py"
    found = definitions(file.read_text(), file)
    yield from rewards_in(file.read_text(), file)
    for function in (
        found["get_cosine_scaled_reward"](max_len=100),
        found["get_repetition_penalty_reward"](ngram_size=2, max_penalty=-1.0),
        found["get_code_format_reward"](),
        found["get_soft_overlong_punishment"](64, 56),
    ):
        yield f"{file.name} {function.__name__}", function


def verl_functions(checkout: Path, folder: Path) -> Named:
    """Yield verl's rewards, imported through links in `folder` so that Ray is not needed."""
    utils = folder / "verl" / "utils"
    utils.mkdir(parents=True)
    for name in ("reward_score", "import_utils.py"):
        (utils / name).symlink_to(checkout.resolve() / "verl" / "utils" / name)
    sys.path.insert(0, str(folder))
    package = importlib.import_module("verl.utils.reward_score")
    yield "default_compute_score", package.default_compute_score
    for name in ("gsm8k", "math_reward", "math_dapo"):
        yield name, importlib.import_module(f"{package.__name__}.{name}").compute_score
    batch = importlib.import_module(f"{package.__name__}.math_batch")
    yield "math_batch", batch.compute_score_batched


class Comparison:
    """Scores `GROUP` through the adapters, and counts the functions whose values differ."""

    def __init__(self, chat: ChatFormat, pool: Pool) -> None:
        self._chat = chat
        self._pool = pool
        self.num_same = 0
        self.num_different = 0

    def episodes(self, reward: Function, row: dict[str, Any]) -> list[Episode]:
        split = Split.open(Task([row], {"it": reward}), "task", held_out=False)
        episodes, errors = Trial.of_row(split, 0, self._chat).score(
            self._pool, split.rewards, GROUP
        )
        if errors:
            raise SystemExit(errors[0])
        return episodes

    def check_trl(self, name: str, function: Function) -> None:
        """Compare on each form of prompt that the function takes when it is called directly."""
        direct = []
        adapted = []
        problem = None
        for prompt in (MESSAGES, QUESTION):
            for truth in TRUTHS:
                columns = dict.fromkeys(TRUTH_COLUMNS, truth) | {"task": "math"}
                try:
                    direct += self._called_as_by_trl(function, prompt, columns)
                except Exception as error:
                    problem = problem or error
                    break
                episodes = self.episodes(from_trl(function), {"prompt": prompt, **columns})
                adapted += [episode.rewards["it"] for episode in episodes]
        if direct:
            self._report(name, direct, adapted)
        else:
            reason = textwrap.shorten(f"{type(problem).__name__}: {problem}", 100)
            print(f"  not run    {name}: called directly, it raises {reason}")

    def check_verl(self, name: str, function: Function) -> None:
        direct = []
        adapted = []
        for source in ("openai/gsm8k", "lighteval/MATH", "math_dapo"):
            row = {
                "data_source": source,
                "prompt": MESSAGES,
                "reward_model": {"style": "rule", "ground_truth": "18"},
                "extra_info": {"index": 0},
            }
            for value in _called_as_by_verl(function, source):
                values = value if isinstance(value, dict) else {"score": value}
                direct.append({key: v for key, v in values.items() if v is not None})
            for episode in self.episodes(from_verl(function), row):
                extras = {key.removeprefix("it/"): v for key, v in episode.extras.items()}
                adapted.append({"score": episode.rewards["it"], **extras})
        self._report(name, direct, adapted)

    def _called_as_by_trl(
        self, function: Function, prompt: Any, columns: dict[str, Any]
    ) -> list[float | None]:
        tokenizer = self._chat.tokenizer
        ids = [tokenizer.encode(text, add_special_tokens=False) for text in GROUP]
        messages = [[{"role": "assistant", "content": text}] for text in GROUP]
        values = function(
            prompts=[prompt] * len(GROUP),
            completions=GROUP if isinstance(prompt, str) else messages,
            completion_ids=[[*one, tokenizer.eos_token_id] for one in ids],
            **{column: [value] * len(GROUP) for column, value in columns.items()},
        )
        return asyncio.run(values) if inspect.iscoroutine(values) else values

    def _report(self, name: str, direct: list[Any], adapted: list[Any]) -> None:
        if direct == adapted:
            self.num_same += 1
            print(
                f"  same       {name}: {len(direct)} values, {len(set(map(str, direct)))} distinct"
            )
        else:
            self.num_different += 1
            print(f"  DIFFERENT  {name}: {direct} directly, and {adapted} through the adapter")


def _called_as_by_verl(function: Function, source: str) -> list[Any]:
    names = inspect.signature(function).parameters
    if "solution_strs" in names:
        return function([source] * len(GROUP), GROUP, ["18"] * len(GROUP), [{}] * len(GROUP))
    first = [source] if "data_source" in names else []
    return [function(*first, text, "18") for text in GROUP]


def show_format_reward(comparison: Comparison, format_reward: Function) -> None:
    """Show what open-r1's format reward makes of a sample that reasons, in each form of it."""

    def of_text(text: str) -> float:
        return format_reward([[{"content": text}]])[0]

    print("open-r1's format_reward of a sample that reasons in its format")
    for name, reward in {
        "completion": lambda completion: of_text(completion),
        "raw_completion": lambda raw_completion: of_text(raw_completion),
        "from_trl": from_trl(format_reward),
    }.items():
        print(f"  {name}: {comparison.episodes(reward, {'prompt': MESSAGES})[0].reward}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--trl", "--open-r1", "--verl"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer, spec = open_model(options.model)
    chat = ChatFormat(tokenizer, ChatConfig(), spec.folder)
    open_r1 = dict(open_r1_functions(options.open_r1))
    with tempfile.TemporaryDirectory() as folder:
        verl = dict(verl_functions(options.verl, Path(folder)))
        with closing(Pool(timeout_s=120, num_workers=1)) as pool:
            comparison = Comparison(chat, pool)
            for title, functions, check in (
                ("TRL", trl_functions(options.trl), comparison.check_trl),
                ("open-r1", open_r1.items(), comparison.check_trl),
                ("verl", verl.items(), comparison.check_verl),
            ):
                print(title)
                for name, function in functions:
                    check(name, function)
            show_format_reward(comparison, open_r1["rewards.py format_reward"])
    print(f"{comparison.num_same} functions agree, and {comparison.num_different} differ.")
    return int(comparison.num_different > 0)


if __name__ == "__main__":
    sys.exit(main())
