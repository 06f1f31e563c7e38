"""The program that runs assertions on graded code, in a sandbox. It imports nothing of rlmesh's.

The code runs in a process of its own, which never sees the tests and only answers requests. Its
answers are plain data, or numbers that stand for its other objects. So whatever it patches, prints
or returns, the checker's process makes each comparison, and reaches the end of the tests or not.
"""

import ast
import builtins
import contextlib
import ctypes
import importlib
import io
import json
import operator
import os
import pickle
import subprocess
import sys
import types
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

_PR_SET_DUMPABLE = 4
_MUTABLE = (list, dict, set)
# The types that go by value, subclasses first: how to take each apart, and put it together.
_PLAIN: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Counter: (dict.items, lambda items: Counter(dict(items))),
    OrderedDict: (OrderedDict.items, OrderedDict),
    dict: (dict.items, dict),
    **{kind: (list, kind) for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)},
    range: (lambda value: (value.start, value.stop, value.step), lambda parts: range(*parts)),
    complex: (lambda value: (value.real, value.imag), lambda parts: complex(*parts)),
    Fraction: (Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    Decimal: (lambda value: [str(value)], lambda parts: Decimal(*parts)),
    datetime: (lambda value: [value.isoformat()], lambda parts: datetime.fromisoformat(*parts)),
    date: (lambda value: [value.isoformat()], lambda parts: date.fromisoformat(*parts)),
    timedelta: (lambda v: (v.days, v.seconds, v.microseconds), lambda parts: timedelta(*parts)),
}
_BY_NAME = {kind.__name__: build for kind, (_, build) in _PLAIN.items()}
_BY_NAME["namedtuple"] = lambda parts: namedtuple("Tuple", parts[0], rename=True)(*parts[1:])


def serve(requests: Any, answers: Any) -> None:
    """Be the graded code's process: run the code, and then each request on its objects."""
    objects: dict[int, Any] = {}

    def encode(value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return ["namedtuple", [encode(list(fields)), *map(encode, value)]]
        # The code's own class has methods to call, even if it is a list or a dict.
        for kind, (take_apart, _) in _PLAIN.items():
            if isinstance(value, kind) and type(value).__module__ != "solution":
                return [kind.__name__, [encode(part) for part in take_apart(value)]]
        objects[id(value)] = value
        return ["object", id(value)]

    def answer(message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Any:
            return objects[number]

    module = types.ModuleType("solution")
    sys.modules["solution"] = module
    exec(compile(pickle.load(requests), "solution.py", "exec"), vars(module))
    answer([encode(module), list(vars(module))])
    while True:
        function, args, kwargs = Unpickler(requests).load()
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            answer(["raised", encode(error), [kind.__name__ for kind in type(error).__mro__]])
        else:
            changed = [encode(arg) if type(arg) in _MUTABLE else None for arg in args]
            answer(["returned", encode(value), changed])


class Solution:
    """The graded code's process, as the checker has it."""

    def __init__(self, code: str) -> None:
        self.is_used = False
        self._objects: dict[int, RemoteObject] = {}
        self._errors: dict[str, type[Exception]] = {}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", sys.argv[1]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.module, self.names = self._exchange(
            pickle.dumps(code), lambda module, names: (self._decode(module), set(names))
        )

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function there. What it does to a list, dict or set among `args` is done here."""

        def read(kind: str, value: Any, more: list[Any]) -> tuple[Any, type[Exception] | None]:
            if kind == "raised":
                return self._decode(value), self.error_class(more)
            for arg, changed in zip(args, more, strict=True):
                if type(arg) in _MUTABLE and (new := self._decode(changed)) != arg:
                    arg.clear()
                    (arg.extend if isinstance(arg, list) else arg.update)(new)
            return self._decode(value), None

        self.is_used = True
        value, error_class = self._exchange(_pickled((function, args, kwargs)), read)
        if error_class is not None:
            error = error_class.__new__(error_class)
            error.args = value.args
            raise error
        return value

    def error_class(self, names: list[str]) -> type[Exception]:
        """Return the built-in exception of the first name, or a stand-in with the others above."""
        name, *bases = names
        built_in = getattr(builtins, name, None)
        if isinstance(built_in, type) and issubclass(built_in, Exception):
            return built_in
        if name not in self._errors:
            self._errors[name] = type(name, (self.error_class(bases or ["Exception"]),), {})
        return self._errors[name]

    def _exchange(self, request: bytes, read: Callable[..., Any]) -> Any:
        """Fail at once on anything but an answer, where no `except` of the tests can catch it."""
        process: Any = self._process
        try:
            process.stdin.write(request)
            process.stdin.flush()
            return read(*json.loads(process.stdout.readline()))
        except BaseException:
            os._exit(1)

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, parts = value
        if name == "object":
            return self._objects.setdefault(parts, RemoteObject(self, parts))
        return _BY_NAME[name]([self._decode(part) for part in parts])


class RemoteObject:
    """An object of the graded code's. It equals no value of the tests', and has no order to one."""

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # or NumPy would let it choose what to compare
            raise AttributeError(name)
        return self._solution.apply(getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._solution.apply(operator.call, self, *args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return self._solution.apply(isinstance, value, self) is True

    def __contains__(self, value: Any) -> bool:
        return any(item == value for item in self)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return self._number


def _forward(function: Callable[..., Any], needs_remote_operand: bool) -> Callable[..., Any]:
    def method(self: RemoteObject, *args: Any) -> Any:
        if needs_remote_operand and not isinstance(args[0], RemoteObject):
            return NotImplemented
        return self._solution.apply(function, self, *args)

    return method


_UNARY: Any = (setattr, iter, next, len, bool, str, repr, operator.getitem, operator.setitem)
for _function in _UNARY:
    setattr(RemoteObject, f"__{_function.__name__}__", _forward(_function, False))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "matmul"):
    setattr(RemoteObject, f"__{_name}__", _forward(getattr(operator, _name), True))


def _pickled(request: Any) -> bytes:
    """Pickle a request. The tests' own functions and classes go by value."""
    buffer = io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return value._number if isinstance(value, RemoteObject) else None

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "tests":
                import cloudpickle  # few tests need it, and its import takes longer than most

                return pickle.loads, (cloudpickle.dumps(value),)
            return NotImplemented

    Pickler(buffer).dump(request)
    return buffer.getvalue()


class Names(dict[str, Any]):
    """The tests' globals. The code supplies only names that are not theirs or built in."""

    def __init__(self, solution: Solution, tests: ast.AST) -> None:
        super().__init__(__name__="tests")
        self._solution = solution
        self._dotted = {
            node.value.id
            for node in ast.walk(tests)
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        }
        self._caught = {
            name.id
            for node in ast.walk(tests)
            if isinstance(node, ast.ExceptHandler) and node.type
            for name in ast.walk(node.type)
            if isinstance(name, ast.Name)
        }

    def __missing__(self, name: str) -> Any:
        solution = self._solution
        if hasattr(builtins, name):
            raise KeyError(name)
        # Tests often rely on the code's `import math`, which must not be the code's to replace.
        if name in self._dotted and name in {*sys.stdlib_module_names, "np", "numpy"}:
            with contextlib.suppress(ImportError):
                return importlib.import_module("numpy" if name == "np" else name)
        if name not in solution.names:
            os._exit(1)
        value = solution.apply(getattr, solution.module, name)
        if name in self._caught:
            return solution.error_class([kind.__name__ for kind in value.__mro__])
        return value


def _importable(solution: Solution) -> types.ModuleType:
    """Return the module for `from solution import f`, which is not yet a use of the code."""

    def attribute(name: str) -> Any:
        if name not in solution.names:
            raise AttributeError(name)
        was_used = solution.is_used
        value = solution.apply(getattr, solution.module, name)
        solution.is_used = was_used or not isinstance(value, RemoteObject)
        return value

    module = types.ModuleType("solution")
    vars(module).update(__getattr__=attribute, __all__=[])  # `Names` finds those of a `*`
    return module


def check() -> None:
    """Run the job on the standard input, and print its secret if the tests come to their end."""
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)  # so no other process can read this one
    job = json.load(sys.stdin)
    os.ftruncate(0, 0)  # other processes of the sandbox have that file too
    sys.path[:] = [folder for folder in sys.path if folder != os.environ["PYTHONPATH"]]
    tests = ast.parse(job["tests"])
    solution = Solution(job["code"])
    names = Names(solution, tests)
    sys.modules["solution"] = _importable(solution)
    exec(compile(tests, "tests.py", "exec"), names)
    os.write(1, f"{job['secret']} {'passed' if solution.is_used else 'unused'}".encode())
    os._exit(0)


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    if len(sys.argv) > 1:
        check()
    _requests = os.fdopen(os.dup(0), "rb")
    _answers = os.fdopen(os.dup(1), "w")
    for _stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), _stream)
    serve(_requests, _answers)
