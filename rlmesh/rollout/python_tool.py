"""A ready tool with which the model runs Python programs in a sandbox."""

import inspect
from typing import Any

from rlmesh.errors import ConfigError, suggest
from rlmesh.rollout.tool_schemas import Tool, Toolset, tools_of_class
from rlmesh.workers.sandbox import Sandbox


class PythonTool(Toolset):
    """In `task.tools`, the tool `python(code)`. Each episode has a scratch folder of its own.

    Args:
        limits: The arguments of `Sandbox`, such as `timeout_s`.
    """

    def __init__(self, **limits: Any) -> None:
        known = inspect.signature(Sandbox).parameters
        for name in limits:
            if name not in known:
                raise ConfigError(f"PythonTool has no limit {name!r}; {suggest(name, known)}")
        self._limits = limits

    def _tools(self) -> list[Tool]:
        self._open().close()  # which checks the limits, and that bubblewrap works
        return tools_of_class(_Interpreter)

    def _open(self) -> "_Interpreter":
        return _Interpreter(Sandbox(**self._limits))


class _Interpreter:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. Files stay, and variables do not."""
        result = self._sandbox.python(code)
        output = (result.stdout + result.stderr).rstrip()
        if result.limit is not None:
            return f"Error: the program was stopped at its {result.limit} limit.\n{output}".rstrip()
        if result.exit_code and not result.stderr:
            return f"{output}\nThe program ended with the code {result.exit_code}.".lstrip()
        return output or "The program printed nothing."

    def close(self) -> None:
        self._sandbox.close()
