"""Measure `math_answer` on files of published answers.

    python scripts/measure_grader.py math500.jsonl olympiadbench.jsonl:final_answer

A file is JSON Lines or Parquet, and its column is `answer` unless one is named after a colon. Each
answer is boxed as it is, rewritten with the same value, and altered in each way that applies to
it. Rewritten answers should earn 1 and altered ones should not. `--show` prints the exceptions.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet

from rlmesh.rewards import math_answer

_NUMBER = re.compile(r"\d*\.\d+|\d+")
# A number with nothing but a name, a unit or a base, which has the same value without them.
_ONE_QUANTITY = re.compile(
    r"(?:[a-z](?:\(x\))?=|\\\$|\+)?[\d.]+ ?"
    r"(?:\\?%|_\{?\d\}?|\^\{?\\(?:circ|prime).*|\\(?:text|mbox).*)?"
)


def read_answers(source: str) -> list[Any]:
    """Read a column, in which `a.b` is the field b of the column a."""
    path, _, column = source.partition(":")
    if path.endswith(".parquet"):
        values = pyarrow.parquet.read_table(path).to_pylist()
    else:
        values = [json.loads(line) for line in Path(path).read_text().splitlines()]
    for key in (column or "answer").split("."):
        values = [value[key] for value in values]
    return values


def as_written(answer: Any) -> str:
    """Return the first accepted answer as it would stand in a box, without dollar signs."""
    text = str(answer[0] if isinstance(answer, list) else answer)
    return re.sub(r"(?<!\\)\$", " ", text).strip().rstrip(" .")


def rewritten(text: str) -> Iterator[str]:
    """Yield other ways to write the same value, which no comparison of text would accept."""
    if re.fullmatch(r"-?\d+", text):
        yield rf"\frac{{{2 * int(text)}}}{{2}}"
    elif not re.search(
        r"[,=<>%:]|\\(?:text|mbox|circ|prime|begin|pm|cup|in|[lg]e[q ]|\$)|\d_|Hz", text
    ):
        yield rf"\frac{{2 \cdot ({text})}}{{2}}"
    if "," in text and not re.search(r"[(\[{]|\d,(?:\\! ?)?\d{3}\b", text):
        yield ", ".join(reversed(text.split(",")))


def altered(text: str) -> Iterator[tuple[str, str]]:
    """Yield each kind of alteration that applies, with its result."""
    numbers = list(_NUMBER.finditer(text))
    for kind, chosen in (("first number", numbers[:1]), ("last number", numbers[1:][-1:])):
        for number in chosen:
            changed = number[0][:-1] + str((int(number[0][-1]) + 1) % 10)
            yield f"a digit of the {kind}", text[: number.start()] + changed + text[number.end() :]
    if numbers and float(numbers[0][0]):
        first = numbers[0]
        if not text[: first.start()].endswith(("^", "_", "frac", "frac ", "sqrt")):
            tenfold = f"{float(first[0]) * 10:.12g}" if "." in first[0] else f"{first[0]}0"
            scaled = text[: first.start()] + tenfold + text[first.end() :]
            yield "the first number times ten", scaled
        if not _ONE_QUANTITY.fullmatch(text):
            yield "the first number alone", first[0]
    if sign := re.search(r"(?<!^)[-+]", text):
        other = "+" if sign[0] == "-" else "-"
        yield "a sign", text[: sign.start()] + other + text[sign.end() :]
    elif re.search(r"[1-9a-zA-Z]", text):
        yield "a sign", text[1:] if text.startswith("-") else f"-{text}"
    if shortened := re.fullmatch(r"(.*[^\s{(^])\s*[-+,][^-+,]+?([)\]]?)", text):
        yield "the last term or item dropped", shortened[1] + shortened[2]
    factor = re.search(r"\\pi|\\sqrt\{\w+\}|(?<=[\d}]) ?[a-z]\b", text)
    if factor and factor[0] != text:
        yield "a factor dropped", text[: factor.start()] + text[factor.end() :]
    if letter := re.search(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])(?!.*=)", text):
        other = "w" if letter[0] != "w" else "v"
        yield "a letter", text[: letter.start()] + other + text[letter.end() :]
    pair = re.fullmatch(r"(.*?\()([^(),]+),([^(),]+)(\).*)", text)
    if pair and pair[2].strip() != pair[3].strip():
        yield "a pair swapped", f"{pair[1]}{pair[3]},{pair[2]}{pair[4]}"
    yield "a second answer added", f"{text}, 9973"


def measure(source: str, show: bool) -> str:
    """Return the table's row for one file. An answer that occurs again is graded once."""
    answers = read_answers(source)
    earned = Counter[str]()
    tried = Counter[str]()
    for printed, count in Counter(map(json.dumps, answers)).items():
        answer = json.loads(printed)
        text = as_written(answer)
        attempts = [("as is", "", text)]
        attempts += [("rewritten", "", other) for other in rewritten(text)]
        attempts += [("altered", kind, other) for kind, other in altered(text)]
        for column, kind, attempt in attempts:
            reward = math_answer(rf"So the answer is $\boxed{{{attempt}}}$.", answer)
            tried[column] += count
            earned[column] += count * (reward == 1)
            earned["unread"] += count * (reward is None and kind == "a second answer added")
            should_pass = column != "altered"
            if show and (reward is None or (reward == 1) != should_pass):
                print(f"  {column} {kind}: {attempt!r} earns {reward} against {answer!r}")
    cells = [
        f"{earned[column]:,} of {tried[column]:,} ({earned[column] / max(tried[column], 1):.2%})"
        for column in ("as is", "rewritten", "altered")
    ]
    return f"| {Path(source).name} | {' | '.join(cells)} | {earned['unread']} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="FILE[:COLUMN]")
    parser.add_argument("--show", action="store_true", help="print each unexpected reward")
    arguments = parser.parse_args()
    print("| Set | As is | Rewritten | Altered | Not understood |\n|---|---|---|---|---|")
    for source in arguments.files:
        print(measure(source, arguments.show), flush=True)


if __name__ == "__main__":
    main()
