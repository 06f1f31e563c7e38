"""Grade a completion against a math problem's gold answer, within a time limit."""

import ast
import re
from contextlib import suppress
from typing import Any

from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from rlmesh.rewards.answer_column import accepted_answers
from rlmesh.rewards.math_equivalence import is_equivalent
from rlmesh.rewards.math_extraction import concluding_formula, final_answers, marked_answer
from rlmesh.rewards.math_parsing import Answer, is_understood, parse

_TIME_LIMIT_S = 5  # for reading the gold answer, and again for comparing with it
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)*\]")


def grade(completion: str, cell: Any) -> float | None:
    """Return 1 or 0, or None if the gold answer is not understood and the completion differs."""
    if isinstance(cell, dict):
        return None
    texts = [text for printed in accepted_answers(cell) for text in _listed(printed)]
    try:
        golds = _read_golds(texts)
    except TimeoutException:
        return None
    with suppress(TimeoutException):  # a completion such as 9^{9^{9^9}} is wrong
        if _matches_any(completion, golds, texts):
            return 1.0
    return 0.0 if any(map(is_understood, golds)) else None


def _listed(text: str) -> list[str]:
    """Return the texts of a list as a CSV file holds it, "['3.2']", or else the text itself."""
    if _PRINTED_LIST.fullmatch(text):
        with suppress(SyntaxError):
            return accepted_answers([ast.literal_eval(item) for item in re.findall(_QUOTED, text)])
    return [text]


@timeout(_TIME_LIMIT_S)
def _read_golds(texts: list[str]) -> list[Answer]:
    golds = [_read_gold(text) for text in texts]
    return [gold for gold in golds if re.search(r"\w", gold.text)]


def _read_gold(text: str) -> Answer:
    marked = marked_answer(text)
    lines = [line for line in marked.splitlines() if line.strip()]
    if len(lines) > 1 and all(re.match(r"\W*[a-zA-Z]\w? *=", line) for line in lines):
        names = {line.partition("=")[0].strip() for line in lines}
        return parse(" , ".join(lines) if len(names) == len(lines) else lines[-1])
    whole = parse(marked)
    has_steps = len(lines) > 1 and "=" in lines[-1] and "=" in lines[0]
    if is_understood(whole) and not has_steps:
        return whole
    is_solution = re.search(r"[A-Za-z]{2}|=", marked)
    conclusion = concluding_formula(marked) if is_solution else None
    return whole if conclusion is None else parse(conclusion)


@timeout(_TIME_LIMIT_S)
def _matches_any(completion: str, golds: list[Answer], cell_texts: list[str]) -> bool:
    for text in dict.fromkeys(final_answers(completion)):
        if golds and text.strip() in cell_texts:  # "Day 5" is right, although the gold is its 5
            return True
        for gold in golds:
            with suppress(Exception):  # SymPy raises many kinds of error on nonsense
                if is_equivalent(gold, parse(text)):
                    return True
    return False
