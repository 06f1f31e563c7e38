"""The reward for code that passes its tests."""

import json
import re
import secrets
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from rlmesh.rewards.code_tests import Case, read_tests
from rlmesh.workers.sandbox import Sandbox

_CODE_BLOCK = re.compile(r"(`{3,})[^`\n]*\n(.*?)\1[ \t\r]*$", re.DOTALL | re.MULTILINE)
_CHECKER = Path(__file__).with_name("code_checker.py").read_text()
_MAX_OUTPUT_BYTES = 1 << 24


def unit_tests(completion: str, tests: Any, timeout_s: float = 10.0) -> float | None:
    """Return 1 if the completion's last code block passes all of the column `tests`, else 0.

    The tests are Python assertions, as a text or a list of texts. Or they are inputs with the
    outputs that the program must print, as a list of `{"input": ..., "output": ...}` or as
    `{"inputs": [...], "outputs": [...]}`. They run in a `Sandbox`, and have `timeout_s` in all.
    Without any tests the result is None, which leaves the episode out.
    """
    parsed = read_tests(tests)
    if not parsed:
        return None
    blocks = _CODE_BLOCK.findall(completion)
    if not blocks:
        return 0.0
    code = textwrap.dedent(blocks[-1][1])
    timeout_s = float(timeout_s)  # a column of a CSV file is a text
    if isinstance(parsed, str):
        return float(_passes_assertions(code, parsed, timeout_s))
    deadline = time.monotonic() + timeout_s
    return float(all(_prints_the_output(code, case, deadline) for case in parsed))


def _passes_assertions(code: str, tests: str, timeout_s: float) -> bool:
    """Run the checker. It reports under a secret, as the code may get at its output."""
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


def _prints_the_output(code: str, case: Case, deadline: float) -> bool:
    """The expected output never enters the sandbox. White space at the ends of lines is ignored."""
    if (left_s := deadline - time.monotonic()) <= 0:
        return False
    with Sandbox(timeout_s=left_s, max_output_bytes=_MAX_OUTPUT_BYTES) as sandbox:
        result = sandbox.python(code, case.input)
    has_ended_well = result.exit_code == 0 and result.limit is None
    return has_ended_well and _lines(result.stdout) == _lines(case.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
