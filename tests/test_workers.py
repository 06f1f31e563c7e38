"""The pool's promises. The rewards are local functions, so that no worker imports this file."""

import asyncio
import ctypes
import functools
import importlib
import io
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from textwrap import dedent

import psutil
import pytest

from rlmesh import RunError
from rlmesh.workers.pool import Pool
from rlmesh.workers.remote import Remote
from tests.waiting import wait_until


def call_all(pool, function, numbers):
    remote = function if isinstance(function, Remote) else Remote(function, "reward", "it")

    async def gather():
        return await asyncio.gather(*(pool.call(remote, {"number": n}) for n in numbers))

    return [value if kind == "returned" else kind for kind, value in asyncio.run(gather())]


def results(function, count, timeout_s=30, num_workers=1):
    """Each call's value, or else the kind of its failure."""
    with closing(Pool(timeout_s, num_workers)) as pool:
        return call_all(pool, function, range(count))


def as_async(function):
    async def reward(number):
        await asyncio.sleep(0.01)
        return function(number)

    return reward


either_form = pytest.mark.parametrize("form", [lambda f: f, as_async], ids=["plain", "async"])


def run_script(folder, text, **options):
    (folder / "script.py").write_text(dedent(text))
    return psutil.Popen([sys.executable, folder / "script.py"], text=True, **options)


def alive(folder):
    """Of the pids that name the folder's files."""
    return [file.name for file in folder.iterdir() if psutil.pid_exists(int(file.name))]


@either_form
def test_a_forked_child_answers_no_call_however_it_ends(form):
    def reward(number):
        if (child := os.fork()) == 0:
            if number % 4 == 1:
                raise ValueError
            if number % 4 == 2:
                sys.exit(7)
            if number % 4 == 3:
                time.sleep(1000)
            return -1
        return 100 * number + (0 if number % 4 == 3 else os.waitpid(child, 0)[1] >> 8)

    assert results(form(reward), 12) == [100 * n + [0, 1, 7, 0][n % 4] for n in range(12)]


def test_a_death_is_noticed_while_a_child_holds_the_socket():
    def reward(number):
        if number == 1:
            if ctypes.PyDLL(None).fork() == 0:  # which runs none of Python's handlers
                time.sleep(1000)
            os._exit(1)
        return number

    assert results(reward, 3, timeout_s=1000) == [0, "lost", 2]


@either_form
def test_what_a_call_does_to_its_files_and_streams_stays_with_it(form):
    def reward(number):
        if number == 1:
            for descriptor in range(3, 64):
                with suppress(OSError):
                    os.write(descriptor, b'\xff\x00[1, "returned", 5]\n[2, "ret')
        elif number == 2:
            os.closerange(0, 1024)
        elif number == 3:
            return 3 + len(sys.stdin.read())
        return number

    assert results(form(reward), 6) == [0, 1, "lost", 3, 4, 5]


def test_each_call_finds_its_streams_and_no_alarm_of_an_earlier_one(capfd):
    def reward(number):
        print(f"call {number} \ud800", sys.stdin.read())
        if number == 0:
            sys.stdout = io.StringIO()
        elif number == 1:
            sys.stdout = io.TextIOWrapper(sys.stdout.detach())
        elif number == 2:
            sys.stdout.close()
            sys.stdin.close()
        elif number == 3:
            os.close(1)
        elif number == 4:
            sys.stdout = os.fdopen(1, "w")
        return number + signal.alarm(100)

    assert results(reward, 6) == [*range(6)]
    assert capfd.readouterr().out == "".join(f"call {n} \\ud800 \n" for n in range(6))


@either_form
def test_a_call_that_moves_its_process_or_lowers_its_recursion_limit_costs_no_other(form, tmp_path):
    def reward(number):
        found = [os.getcwd(), sys.getrecursionlimit() >= 1000]  # noqa: PTH109
        os.chdir(tmp_path)
        sys.setrecursionlimit(100)
        return found

    remote = Remote(form(reward), "tool", "it")
    with closing(Pool(30, 1)) as pool:
        first = call_all(pool, remote, [0])
        assert call_all(pool, remote, [1]) == first


def test_a_cached_helper_reaches_the_worker_with_a_cache_of_its_own():
    @functools.lru_cache(maxsize=200)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def reward(number):
        return fibonacci(60) + fibonacci.cache_info().maxsize

    assert results(reward, 1) == [1548008755920 + 200]


@either_form
def test_any_exception_is_its_own_calls_failure(form):
    errors = [SystemExit(0), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit()]

    def reward(number):
        if number < len(errors):
            raise errors[number]
        return number

    assert results(form(reward), 6) == [*["raised"] * 4, 4, 5]


def test_an_exit_in_a_calls_own_task_or_its_cancelling_others_costs_no_neighbour():
    async def leave():
        sys.exit()

    async def reward(number):
        if number == 2:
            await asyncio.create_task(leave())
        if number == 3:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
        await asyncio.sleep(0.1)
        return number

    assert results(reward, 5) == [0, 1, "raised", 3, 4]


def test_an_answer_after_the_limit_is_nobodys():
    async def reward(number):
        if number == 0:
            time.sleep(1.2)
        for _ in range({1: 1, 2: 1000}.get(number, 0)):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)
        if number == 3:
            await asyncio.to_thread(time.sleep, 1000)
        return number

    with closing(Pool(1, 1)) as pool:
        assert call_all(pool, reward, range(5)) == [*["lost"] * 4, 4]
        assert call_all(pool, reward, [5, 6]) == [5, 6]


@pytest.mark.parametrize("way", ["itself", "in a task", "in a thread", "holding the interpreter"])
def test_an_async_call_is_not_charged_for_its_neighbours(way):
    async def block():
        time.sleep(0.1)

    async def reward(number):
        await asyncio.sleep(0.01)
        if way == "itself":
            await block()
        elif way == "in a task":
            await asyncio.create_task(block())
        elif way == "in a thread":
            await asyncio.to_thread(time.sleep, 0.5)
        else:
            await asyncio.to_thread(ctypes.PyDLL(None).usleep, 100_000)
        await asyncio.sleep(0.01)
        return number

    assert results(reward, 25, timeout_s=1.5) == [*range(25)]


def test_a_call_joins_a_worker_whose_calls_still_wait(tmp_path):
    async def reward(number):
        (tmp_path / str(number)).touch()
        while not (tmp_path / "1").exists():
            await asyncio.sleep(0.01)
        return number

    async def one_after_the_other():
        first = asyncio.create_task(pool.call(remote, {"number": 0}))
        await asyncio.to_thread(wait_until, (tmp_path / "0").exists)
        return [await pool.call(remote, {"number": 1}), await first]

    remote = Remote(reward, "reward", "it")
    with closing(Pool(20, 1)) as pool:
        assert asyncio.run(one_after_the_other()) == [("returned", 1), ("returned", 0)]


def test_a_long_queue_is_answered_in_full():
    async def reward(number):
        return number

    assert results(reward, 5000, num_workers=2) == [*range(5000)]


def test_a_function_that_no_worker_can_load_stops_the_run():
    class Fragile:
        def __init__(self, *failure):
            self.failure = failure

        def __reduce__(self):
            return self.failure

        def __call__(self):
            return 0

    for reward, cause in [(Fragile(int, ("x",)), "ValueError"), (Fragile(os._exit, (1,)), "died")]:
        with pytest.raises(RunError, match=f"(?s)cannot load reward it.*{cause}"):
            results(reward, 1)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_every_worker_runs_the_code_as_it_was_when_the_pool_began(
    tmp_path, monkeypatch, is_deleted
):
    def write(digit):
        for name in ("early", "late", "kit/__init__", "kit/part", "loose/part"):
            file = tmp_path / "code" / f"{name}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"DIGIT = '{digit}'")

    write(1)
    monkeypatch.syspath_prepend(tmp_path / "code")
    early = importlib.import_module("early")

    def reward(number):
        if number < 0:
            os._exit(1)
        names = ("late", "kit", "kit.part", "loose.part")
        return int("".join(m.DIGIT for m in (early, *map(importlib.import_module, names))))

    remote = Remote(reward, "reward", "it")
    del sys.modules["early"]
    with closing(Pool(30, 1)) as pool:
        shutil.rmtree(tmp_path / "code") if is_deleted else write(2)
        assert call_all(pool, remote, [0, -1, 0]) == [11111, "lost", 11111]
    write(3)
    assert results(remote, 1) == [33333]


def test_a_module_that_the_reward_itself_writes_is_read_anew(tmp_path, monkeypatch):
    (tmp_path / "solution.py").write_text("VALUE = -1")
    monkeypatch.syspath_prepend(tmp_path)

    def reward(number):
        (tmp_path / "solution.py").write_text(f"VALUE = {10**number}")
        sys.modules.pop("solution", None)
        return importlib.import_module("solution").VALUE

    assert results(reward, 2) == [1, 10]


@pytest.mark.parametrize("place", ["config file", "script"])
def test_multiprocessing_works_on_the_helpers_of_a_config_file_or_script(tmp_path, place):
    helpers = """
        import functools
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass

        offset = 0

        @dataclass
        class Box:
            value: int

        def set_offset(value):
            global offset
            offset = value

        @functools.cache
        def power(value):
            return value**2

        def square(box):
            return Box(power(box.value) + offset)

        def reward(method):
            context = multiprocessing.get_context(method)
            with context.Pool(1, set_offset, (100,)) as pool:
                [box] = pool.map(square, [Box(3)])
                assert pool.map(power, [4]) == [16]
            with ProcessPoolExecutor(1, context) as executor:
                return executor.submit(square, box).result().value
    """
    (tmp_path / "config.py").write_text(dedent(helpers))
    if place == "config file":
        helpers = f"""
        from rlmesh.config.registry import registered
        registered({str(tmp_path / "config.py")!r})
        reward = sys.modules["rlmesh_config_config"].reward
        """
    script = f"""
        import asyncio, sys
        from rlmesh.workers.pool import Pool
        from rlmesh.workers.remote import Remote
        {helpers}
        pool = Pool(60, 1)
        for method in ("fork", "spawn", "forkserver"):
            print(*asyncio.run(pool.call(Remote(reward, "reward", "it"), {{"method": method}})))
        pool.close()
    """
    output, _ = run_script(tmp_path, script, stdout=subprocess.PIPE).communicate()
    assert output == f"returned {109.0**2}\n" * 3


@either_form
def test_what_a_call_starts_ends_with_its_worker(tmp_path, form):
    def reward(number):
        orphan = f"sleep 1000 & touch {tmp_path}/$!"
        subprocess.run(["sh", "-c", orphan], start_new_session=True)
        if number == 1:
            os._exit(1)
        return sum(range(10**12)) if number == 2 else number

    with closing(Pool(1, 1)) as pool:
        for number in (1, 2):
            assert call_all(pool, form(reward), [number]) == ["lost"]
            assert not alive(tmp_path)
        assert call_all(pool, form(reward), [0]) == [0]
        assert len(alive(tmp_path)) == 1
    assert not alive(tmp_path)


def test_a_killed_driver_leaves_nothing_of_a_reward_that_spins(tmp_path):
    script = f"""
        import asyncio, os, subprocess
        from rlmesh.workers.pool import Pool
        from rlmesh.workers.remote import Remote

        def reward():
            orphan = f"sleep 1000 & cd {tmp_path}/pids; touch $! {{os.getpid()}}"
            subprocess.run(["sh", "-c", orphan], start_new_session=True)
            return sum(range(10**12))

        asyncio.run(Pool(1000).call(Remote(reward, "reward", "it"), {{}}))
    """
    (pids := tmp_path / "pids").mkdir()
    driver = run_script(tmp_path, script)
    try:
        wait_until(lambda: len(alive(pids)) == 2, 60)
    finally:
        driver.kill()
        driver.wait()
    wait_until(lambda: not alive(pids), 60)


def test_output_whose_reader_has_left_fails_neither_a_call_nor_the_driver(
    tmp_path, monkeypatch, pytestconfig
):
    script = """
        import asyncio, os, subprocess
        from rlmesh.console import outlive_readers
        from rlmesh.workers.pool import Pool
        from rlmesh.workers.remote import Remote
        from tests.waiting import wait_until

        def reward():
            subprocess.run(["seq", "100000"], check=True)
            print("line\\n" * 100000)
            return 1

        outlive_readers()
        pool = Pool(60)
        assert asyncio.run(pool.call(Remote(reward, "reward", "it"), {})) == ("returned", 1)
        print("at once", flush=True)
        wait_until(lambda: os.path.samefile(1, os.devnull), 30)  # a thread replaces the pipe
        reward()
        print("for the flush at exit")
    """
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    driver = run_script(tmp_path, script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert driver.stdout.readline() == "1\n"
    driver.stdout.close()
    assert driver.wait() == 0
