"""Read a row's tests, as one program of assertions or as inputs with their outputs."""

import ast
import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np

_RUNNER = re.compile(r"\b(unittest|pytest)\.main\(")


class Case(NamedTuple):
    """A program's standard input, and what it must print."""

    input: str
    output: str


def read_tests(cell: Any) -> str | list[Case]:
    """Return a cell's assertions as one program, or its cases. A CSV file has a list as text."""
    tests = _from_text(cell) if isinstance(cell, str) else cell
    if tests is None or (isinstance(tests, float) and np.isnan(tests)):
        return []
    if isinstance(tests, str):
        return _as_program(textwrap.dedent(tests))
    if isinstance(tests, Mapping) and {"inputs", "outputs"} <= tests.keys():
        if tests.get("fn_name"):
            raise ValueError("tests with a fn_name call a function; write them as assertions")
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        return [Case(_text(given), _text(expected)) for given, expected in pairs]
    items = list(tests) if isinstance(tests, list | tuple | np.ndarray) else [tests]
    if all(isinstance(item, str) for item in items):
        return _as_program("\n".join(map(textwrap.dedent, items)))
    if all(isinstance(item, Mapping) and {"input", "output"} <= item.keys() for item in items):
        return [Case(_text(item["input"]), _text(item["output"])) for item in items]
    raise ValueError(
        f'tests must be assertions, or a list of {{"input": ..., "output": ...}}, not {cell!r:.80}'
    )


def _as_program(source: str) -> str:
    """Return a program that runs all the tests in `source`, as a script and as pytest would.

    Raises for tests that would check nothing, as a fault of the data must not become a reward.
    """
    statements = []
    for node in ast.parse(source.strip(), "the column tests").body:
        is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        statements += node.body if isinstance(node, ast.If) and is_main else [node]
    statements = [node for node in statements if not _starts_a_test_runner(node)]
    if not statements:
        return ""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    has_bare_comparison = any(
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in statements
    )
    if has_bare_comparison or not re.search("assert|raise", source):
        raise ValueError(f"tests must check with `assert`, unlike {source!r:.80}")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    calls = [_call_of(node, used) for node in statements]
    return "\n".join([*map(ast.unparse, statements), *filter(None, calls)])


def _starts_a_test_runner(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr | ast.Raise) and bool(_RUNNER.search(ast.unparse(node)))


def _call_of(node: ast.stmt, used: set[str]) -> str | None:
    """Return the statement that runs a test which `node` defines, unless the tests call that."""
    if isinstance(node, ast.ClassDef):
        if any(ast.unparse(base).endswith("TestCase") for base in node.bases):
            loader = "__import__('unittest').defaultTestLoader"
            return f"{loader}.loadTestsFromTestCase({node.name}).debug()"
        if not node.name.startswith("Test") or not any(map(_is_test_function, node.body)):
            return None
    elif not _is_test_function(node):
        return None
    if node.name in used:
        return None
    if isinstance(node, ast.FunctionDef) and not node.args.args:
        return f"{node.name}()"
    raise ValueError(
        f"nothing would run the test {node.name}. Call it, or write it as a plain function "
        "without arguments, or as a unittest.TestCase"
    )


def _is_test_function(node: ast.stmt) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")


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
