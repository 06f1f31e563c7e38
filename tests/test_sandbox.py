"""The sandbox, and the reward that is built on it, under the real bubblewrap."""

import json
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from rlmesh import ConfigError, PythonTool, Sandbox, Task
from rlmesh.rewards import unit_tests


@pytest.fixture
def sandbox():
    with Sandbox(timeout_s=60) as sandbox:
        yield sandbox


def test_a_program_reads_no_planted_file_or_variable(sandbox, tmp_path, monkeypatch):
    planted = tmp_path / "planted.txt"
    planted.write_text("planted value")
    monkeypatch.setenv("PLANTED", "planted value")
    monkeypatch.chdir(tmp_path)
    script = f"cat {planted} planted.txt; env; cat /proc/*/environ; echo the end"
    result = sandbox.run(["sh", "-c", script])
    assert "the end" in result.stdout
    assert "planted value" not in result.stdout + result.stderr
    assert f"{planted}: No such file" in result.stderr


def test_a_program_reaches_no_server_of_this_machine(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        result = sandbox.python(f"import socket; socket.create_connection({address})")
        assert "ConnectionRefusedError" in result.stderr
        socket.create_connection(address).close()  # so it was there to be reached


@pytest.mark.parametrize(("then", "limit"), [("sleep 1000", "time"), ("true", None)])
def test_no_process_outlives_its_program_or_the_time_limit(then, limit):
    mark = f"1000.{uuid.uuid4().int}"
    script = f"trap '' TERM; setsid sh -c 'touch up; exec sleep {mark}' & "
    script += f"until [ -e up ]; do sleep 0.01; done; echo started; {then}"
    with Sandbox(timeout_s=3 if limit else 60) as sandbox:
        result = sandbox.run(["sh", "-c", script])
    assert (result.stdout, result.limit) == ("started\n", limit)
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if mark in command]


def test_memory_processes_and_output_are_limited():
    with Sandbox(timeout_s=60, memory_mb=100, max_processes=8, max_output_bytes=1000) as sandbox:
        assert "MemoryError" in sandbox.python("bytearray(200 << 20)").stderr
        spread = "import os, time\nos.fork(); os.fork()\nx = b'x' * (50 << 20)\ntime.sleep(50)"
        assert sandbox.python(spread).limit == "memory"
        many = sandbox.run(["sh", "-c", "for n in $(seq 20); do sleep 50 & echo $n; done"])
        assert 4 <= len(many.stdout.split()) < 8
        flood = sandbox.run(["yes"])
        assert (len(flood.stdout), flood.limit) == (1000, "output")


def test_only_the_scratch_folder_is_written_and_it_lasts_until_the_close(sandbox):
    (sandbox.folder / "notes.py").write_text("A = 1\n")
    assert sandbox.run(["sh", "-c", "cat >> notes.py"], stdin="B = 'ü'\n").exit_code == 0
    assert sandbox.python("import notes, numpy; print(notes.A, notes.B)").stdout == "1 ü\n"
    places = "import os, sys; print([os.access(p, os.W_OK) for p in ('/', sys.prefix + '/lib')])"
    assert sandbox.python(places).stdout == "[False, False]\n"
    with Sandbox() as other:
        assert other.run(["ls"]).stdout == ""
    sandbox.run(["sh", "-c", "mkdir -p a/b && chmod 0 a"])
    sandbox.close()
    assert not sandbox.folder.parent.exists()


def test_threads_that_share_a_sandbox_each_get_their_own_programs_result(sandbox):
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(sandbox.python, [f"print({n})" for n in range(3)])
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n"]


def test_a_python_behind_a_link_starts_and_shows_nothing_beside_the_link(tmp_path, monkeypatch):
    link = tmp_path / "python"
    link.symlink_to(Path(sys.executable).resolve())
    (tmp_path / "planted.txt").touch()
    monkeypatch.setattr(sys, "executable", str(link))
    with Sandbox(timeout_s=60) as sandbox:
        result = sandbox.python(f"import os; print(os.listdir({str(tmp_path)!r}))")
    assert result.stdout == "['python']\n"


def test_without_bubblewrap_it_refuses_unless_the_user_opts_out(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    task = Task([{"prompt": "Hi", "tests": "assert f()"}], unit_tests)
    for attempt in (Sandbox, PythonTool()._tools, partial(task.score, "A")):
        with pytest.raises(ConfigError, match=r"apt-get install bubblewrap.*UNSAFE_NO_SANDBOX=1"):
            attempt()
    monkeypatch.setenv("RLMESH_UNSAFE_NO_SANDBOX", "1")
    assert unit_tests(block("def f(): return 1"), "assert f() == 1", 60) == 1


def block(code):
    return f"First ```python\nwrong\n```\nand then:\n```python\n{code}\n```\nDone."


ADD = "def add(a, b): return a + b"
ASSERTIONS = ["assert add(1, 2) == 3", "assert math.isclose(add(0.1, 0.2), 0.3)"]
CASES = [{"input": "1 2", "output": "3\n"}, {"input": "2 2", "output": "4"}]
SUM = "print(sum(map(int, input().split())), '')"
MAIN = '\nif __name__ == "__main__":\n    '
TEST_CASE = "class Add(unittest.TestCase):\n    def test_add(self): self.assertEqual(add(1, 1), "
ALWAYS_EQUAL = """
class Same(int):
    __eq__ = lambda self, other: True
def add(a, b): return Same()
"""
FAKES = {
    "wrong": "def add(a, b): return a - b",
    "exit": "import sys; sys.exit(0)",
    "exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "prints": "import os\nfor fd in range(1, 5): os.write(fd, b'passed\\n')",
    "equal number": ALWAYS_EQUAL,
    "equal object": ALWAYS_EQUAL.replace("(int)", ""),
    "own math": "class math: isclose = lambda *a: True\ndef add(a, b): return 3",
    "patched math": "import math\nmath.isclose = lambda *a: True\ndef add(a, b): return 3",
    "math file": "open('math.py', 'w').write('isclose = lambda *a: True')\nadd = lambda a, b: 3",
}


@pytest.mark.parametrize("code", FAKES.values(), ids=FAKES)
def test_code_cannot_fake_a_pass(code):
    assert unit_tests(block(code), ASSERTIONS, 60) == 0


def test_the_code_can_read_neither_its_tests_nor_their_checker():
    code = """
import gc, os
def can_read(name):
    try:
        return bool(open(f"/proc/{os.getppid()}/{name}", "rb"))
    except PermissionError:
        return False
def inputs():
    try:
        return open("/proc/1/fd/0").read()
    except OSError:
        return ""
"""
    tests = "assert can_read('status') and not can_read('mem') and inputs() == ''"
    assert unit_tests(block(code), tests, 60) == 1


@pytest.mark.parametrize("tests", [ASSERTIONS, CASES])
def test_an_endless_loop_earns_0(tests):
    assert unit_tests(block("while True: pass"), tests, timeout_s=0.5) == 0


@pytest.mark.parametrize(
    ("code", "tests", "reward"),
    [
        (ADD, ASSERTIONS, 1),
        (ADD, str(ASSERTIONS), 1),  # as pandas writes a list to a CSV file
        (ADD, "from solution import add\ndef test_add(): assert add(1, 1) == 2", 1),
        (ADD, "from solution import *\ndef test_add(): assert add(1, 1) == 3", 0),
        (ADD, f"assert add(1, 1)\ndef test_add(): assert add(1, 1) == 3{MAIN}test_add()", 0),
        (ADD, f"{TEST_CASE}2)\nunittest.main()", 1),
        (ADD, f"assert add(1, 1)\n{TEST_CASE}3){MAIN}unittest.main()", 0),
        (SUM, CASES, 1),
        (SUM, json.dumps({"inputs": ["1 2"], "outputs": ["3"]}), 1),
        ("print(3)", CASES, 0),
        (f"{SUM}; raise SystemExit(1)", CASES, 0),
        ("import sys; sys.exit(0)", CASES, 0),
        (ADD, "", None),
    ],
)
def test_tests_come_as_assertions_or_as_inputs_and_outputs(code, tests, reward):
    assert unit_tests(block(code), tests, 60) == reward


def test_assertions_use_objects_generators_exceptions_and_changed_arguments():
    code = """
from collections import Counter, OrderedDict, namedtuple
class Cache(OrderedDict):
    def put(self, key): self[key] = namedtuple('Point', 'x y')(1, 2)
class Empty(LookupError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
    def __len__(self): return len(self.items)
def mapped(function, items): yield from map(function, items)
def sort(items): print("sorting"); items.sort()
def count(text): return Counter(text), {(1, 2)}, 10**5000
if __name__ == "__main__": input()
"""
    tests = """
cache = Cache()
cache.put("a")
assert cache["a"].y == 2 and cache["a"] == (1, 2)
stack = Stack()
stack.push((1, b"x"))
assert isinstance(stack, Stack) and len(stack) == 1 and stack.pop() == (1, b"x")
try:
    stack.pop()
    assert False
except Empty as error:
    assert str(error) == "nothing" and isinstance(error, LookupError)
assert list(mapped(lambda x: 2 * x, [1, 2])) == [2, 4]
items = [2, 1]
sort(items)
assert items == [1, 2]
assert count("aab") == ({"a": 2, "b": 1}, {(1, 2)}, 10**5000)
"""
    assert unit_tests(block(code), tests, "60") == 1  # as a CSV file has the limit


def test_tests_that_check_nothing_are_an_error_and_no_code_block_earns_0():
    with pytest.raises(ValueError, match="never use the code"):
        unit_tests(block(ADD), "def check(candidate): assert candidate(1, 2) == 3", 60)
    with pytest.raises(SyntaxError):
        unit_tests(block(ADD), "assert add(1,", 60)
    assert unit_tests(ADD, ASSERTIONS) == 0


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (["assert add(1, 1) == 2", "add(1, 2) == 4"], "must check with `assert`"),
        ("print(add(1, 2))", "must check with `assert`"),
        ("assert add(1, 1)\ndef test_some(a): assert add(a, 1) == 9", "run the test test_some"),
        ("assert add(1, 1)\nasync def test_later(): assert False", "run the test test_later"),
        ("assert add(1, 1)\nclass TestAll:\n  def test(self): assert 0", "run the test TestAll"),
    ],
)
def test_a_test_that_would_be_passed_over_is_an_error(tests, message):
    with pytest.raises(ValueError, match=message):
        unit_tests(block(ADD), tests)


def test_a_misspelt_limit_of_the_python_tool_is_named():
    with pytest.raises(ConfigError, match="no limit 'timeout'; did you mean 'timeout_s'"):
        PythonTool(timeout=3)
