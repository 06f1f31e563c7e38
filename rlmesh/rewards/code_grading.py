"""The reward for code that passes its tests."""

import ast
import json
import re
import secrets
import sys
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlmesh.workers.sandbox import Sandbox

_CODE_BLOCK = re.compile(r"(`{3,})[^`\n]*\n(.*?)\1[ \t\r]*$", re.DOTALL | re.MULTILINE)
_CHECKER = Path(__file__).with_name("code_checker.py").read_text()
_MAX_OUTPUT_BYTES = 1 << 24


class _Case(NamedTuple):
    input: str
    output: str


def unit_tests(completion: str, tests: Any, timeout_s: float = 10.0) -> float | None:
    """Return 1 if the completion's last code block passes all of the column `tests`, else 0.

    The tests are Python assertions, as a text or a list of texts. Or they are inputs with the
    outputs that the program must print, as a list of `{"input": ..., "output": ...}` or as
    `{"inputs": [...], "outputs": [...]}`. They run in a `Sandbox`, and have `timeout_s` in all.
    Without any tests the result is None, which leaves the episode out.
    """
    parsed = _parsed(tests)
    if not parsed:
        return None
    blocks = _CODE_BLOCK.findall(completion)
    if not blocks:
        return 0.0
    code = textwrap.dedent(blocks[-1][1])
    if isinstance(parsed, str):
        return float(_passes_assertions(code, parsed, timeout_s))
    deadline = time.monotonic() + timeout_s
    return float(all(_prints_the_output(code, case, deadline) for case in parsed))


def _passes_assertions(code: str, tests: str, timeout_s: float) -> bool:
    """Run the checker. It reports under a secret, as the code may get at its output."""
    ast.parse(tests, "the column tests")  # a fault of the data must not pass for one of the code
    secret = secrets.token_hex(16)
    job = json.dumps({"code": code, "tests": tests, "secret": secret})
    with Sandbox(timeout_s=timeout_s) as sandbox:
        result = sandbox.run([sys.executable, "-P", "-c", _CHECKER, _CHECKER], job)
    if f"{secret} unused" in result.stdout:
        raise ValueError(
            "the tests never use the code. If they define a function such as `check(candidate)`, "
            "they must also call it"
        )
    return f"{secret} passed" in result.stdout


def _prints_the_output(code: str, case: _Case, deadline: float) -> bool:
    """The expected output never enters the sandbox. White space at the ends of lines is ignored."""
    if (left_s := deadline - time.monotonic()) <= 0:
        return False
    with Sandbox(timeout_s=left_s, max_output_bytes=_MAX_OUTPUT_BYTES) as sandbox:
        result = sandbox.python(code, case.input)
    has_ended_well = result.exit_code == 0 and result.limit is None
    return has_ended_well and _lines(result.stdout) == _lines(case.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _parsed(cell: Any) -> str | list[_Case]:
    """Return a cell's assertions as one program, or its cases. A CSV file has a list as text."""
    tests = _from_text(cell) if isinstance(cell, str) else cell
    if tests is None or (isinstance(tests, float) and np.isnan(tests)):
        return []
    if isinstance(tests, str):
        return textwrap.dedent(tests).strip()
    if isinstance(tests, Mapping) and {"inputs", "outputs"} <= tests.keys():
        if tests.get("fn_name"):
            raise ValueError("tests with a fn_name call a function; write them as assertions")
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        return [_Case(_text(given), _text(expected)) for given, expected in pairs]
    items = list(tests) if isinstance(tests, list | tuple | np.ndarray) else [tests]
    if all(isinstance(item, str) for item in items):
        return "\n".join(map(textwrap.dedent, items)).strip()
    if all(isinstance(item, Mapping) and {"input", "output"} <= item.keys() for item in items):
        return [_Case(_text(item["input"]), _text(item["output"])) for item in items]
    raise ValueError(
        f'tests must be assertions, or a list of {{"input": ..., "output": ...}}, not {cell!r:.80}'
    )


def _from_text(text: str) -> Any:
    """Return the list or dict that a text spells in JSON or in Python, or else the text."""
    if text.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            try:
                return read(text.strip())
            except (ValueError, SyntaxError):
                continue
    return text


def _text(value: Any) -> str:
    """Return an input or output as a text. A list holds its lines."""
    is_list = isinstance(value, list | tuple | np.ndarray)
    return "\n".join(map(str, value)) if is_list else str(value)
