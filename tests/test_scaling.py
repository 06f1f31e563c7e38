"""The autoscaler's policy, the control channel, and a real pool that grows and shrinks."""

import asyncio
import contextlib
import os
import socket
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

import rlmesh
from rlmesh import scale
from rlmesh.config.schema import AutoscaleConfig
from rlmesh.mesh.role_mesh import RoleMesh
from rlmesh.run import control as channel
from rlmesh.serving.autoscaler import AutoscalerState, LoadReading, decide
from scripts import simulate_autoscaler as simulated
from scripts.driver import lines, ranks
from tests import runs
from tests.waiting import wait_until

RULE = AutoscaleConfig(queue=10, wait_s=5, sustain_s=2, cooldown_s=10, idle_s=30)


def changes(load, seconds=100):
    """Return the changes of a pool of 1 to 4 replicas, given each second's signals by `load`."""
    state = AutoscalerState()
    target = 1
    found = []
    for now in range(seconds):
        signals = {"episodes": 0, "waited_s": 0, "cache_use": 0} | load(now)
        reading = LoadReading(time_s=now, target=target, serving=target, **signals)
        state, decision = decide(RULE, 1, 4, state, reading)
        if decision is not None:
            target = decision.target
            found.append((now, target, decision.reason))
    return found


def test_each_signal_makes_a_pool_grow_and_idleness_makes_it_shrink():
    shrinks = (35, 1, "1 would have been enough for 30 s")
    for signals, grows in [
        ({"episodes": 25}, (2, 3, "25 episodes are queued")),
        ({"episodes": 999}, (2, 4, "999 episodes are queued")),
        ({"waited_s": 60}, (2, 2, "a group has waited 60 s")),
        ({"cache_use": 0.95}, (2, 2, "the cache is 95% full")),
    ]:
        assert changes(lambda now, signals=signals: signals if now < 5 else {}) == [grows, shrinks]


def test_growth_needs_lasting_pressure_and_waits_for_its_cooldown():
    assert changes(lambda now: {"episodes": 99 * (now % 3 > 0)}) == []
    assert [change[:2] for change in changes(lambda now: {"waited_s": 9})] == [
        (2, 2),
        (12, 3),
        (22, 4),
    ]


def test_a_load_at_the_threshold_or_in_a_rhythm_does_not_keep_a_pool_changing():
    assert len(changes(lambda now: {"episodes": 11 if now < 5 else 9}, 1000)) == 1
    rhythm = changes(lambda now: {"episodes": 20 * (now % 45 < 5)}, 1000)
    assert [change[:2] for change in rhythm] == [(2, 2), (35, 1), (47, 2)]


@pytest.mark.parametrize("start_s", [20, 60])
@pytest.mark.parametrize("name", simulated.loads(0))
def test_on_bursty_load_it_costs_far_less_than_a_pool_for_the_peak(name, start_s):
    ours, fixed = (simulated.simulate(simulated.loads(0)[name], n, start_s) for n in (1, 4))
    assert ours.replica_seconds <= 0.7 * fixed.replica_seconds
    assert fixed.seconds < ours.seconds <= 1.1 * fixed.seconds
    assert ours.flaps == 0 < len(ours.changes)


@contextlib.contextmanager
def as_nobody():
    os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(0)


def test_only_its_owner_reaches_a_run_and_only_while_it_runs(tmp_path, capsys):
    assert scale.main([str(tmp_path)]) == 2
    (tmp_path / "logs").mkdir()
    (tmp_path / "config.json").touch()
    heard = []

    async def answer(request):
        heard.append(request)
        return []

    async def serve():
        async with channel.listening(tmp_path, answer):
            assert await asyncio.to_thread(channel.send_request, tmp_path, {"from": "owner"}) == []
            file = tmp_path / "logs/.control"
            assert file.stat().st_mode & 0o077 == 0
            if os.geteuid() == 0:  # another user who has found out the socket's name
                with socket.socket(socket.AF_UNIX) as other:
                    name = b"\0" + file.read_bytes()
                    with as_nobody():
                        other.connect(name)
                    other.sendall(b"{}\n")
                    with contextlib.suppress(ConnectionResetError):
                        assert await asyncio.to_thread(other.recv, 100) == b""

    asyncio.run(serve())
    assert heard == [{"from": "owner"}]
    assert scale.main([str(tmp_path)]) == 1
    assert "is not running" in capsys.readouterr().err


@pytest.mark.processes
@pytest.mark.usefixtures("whole_runs")
def test_a_pool_that_grows_loses_a_replica_and_shrinks_answers_as_a_fixed_one(
    tmp_path, model_folder, monkeypatch, capsys
):
    config = replace(runs.letters(), out=tmp_path, steps=1)
    judge = rlmesh.Judge(model_folder(), "<b>{completion}", len, max_tokens=3, temperature=1)
    config.algorithm.kl = 0
    config.task.reward = judge
    call = RoleMesh.call_first
    answered = []
    verdicts = {}
    stops = []

    async def noting_answers(mesh, endpoint, *arguments):
        answers = await call(mesh, endpoint, *arguments)
        answered.extend((mesh.role.name, name) for name in answers[0])
        return answers

    def states():
        return [(replica.name, replica.state) for replica in run.pools()[1].replicas]

    with rlmesh.Experiment(config) as run:
        run.train()
        manager = run._supervisor.loop.rollout_manager
        ask = manager.rollout([], None, 1, 0).ask_judge
        numbers = count()
        judge = manager.judges.local["judge"]

        async def keep_asking():
            while not stops:
                verdicts[number] = await ask(judge, f"{(number := next(numbers)) % 500}")
                await asyncio.sleep(0.5)  # which leaves the new replicas a core to start on

        async def gathered(calls):
            return await asyncio.gather(*calls)

        fixed = run._events.run(gathered(ask(judge, f"{number}") for number in range(500)))
        monkeypatch.setattr(RoleMesh, "call_first", noting_answers)
        load = asyncio.run_coroutine_threadsafe(
            gathered(keep_asking() for _ in range(64)), run._events.loop
        )

        with pytest.raises(rlmesh.RunError, match="judge stays at 1: no device has"):
            run.scale("judge", 100_000)
        assert scale.main([str(tmp_path), "jugde", "2"]) == 2
        assert scale.main([str(tmp_path), "judge", "0"]) == 2
        assert states() == [("judge.0", "serving")]

        with monkeypatch.context() as patch:
            patch.setattr(RoleMesh, "start", lambda *_: asyncio.sleep(1000))  # until the kill
            assert scale.main([str(tmp_path), "judge", "3", "--no-wait"]) == 0
            failing = states()[-1][0]
            wait_until(lambda: ranks(tmp_path, failing), 200)
            ranks(tmp_path, failing)[0].kill()
            wait_until(lambda: states() == [("judge.0", "serving")], 200)

        grown = [replica.name for replica in run.scale("judge", 3).replicas]
        assert [replica.name for replica in run.scale("judge", 3).replicas] == grown
        wait_until(lambda: {name for name, _ in answered} >= set(grown), 200)
        wait_until(lambda: run.pools()[1].replicas[1].episodes, 200)
        ranks(tmp_path, grown[1])[0].kill()
        wait_until(lambda: (grown[1], "restarting") in states(), 200)
        wait_until(lambda: len(verdicts) >= 4000, 200)
        leaving = ranks(tmp_path, grown[2])
        assert scale.main([str(tmp_path), "judge", "1"]) == 0
        assert states() == [("judge.0", "serving")]
        runs.assert_gone(leaving)
        stops.append(True)
        load.result(60)

    assert verdicts == {number: fixed[number % 500] for number in range(next(numbers))}
    assert len(set(fixed)) > 100
    assert list(Counter(name for _, name in answered).values()) == [1] * len(verdicts)
    events = lines(tmp_path / "scaling.jsonl")
    assert [(e["from"], e["to"]) for e in events] == [(1, 1), (1, 3), (3, 1), (1, 3), (3, 1)]
    assert f"{failing} did not start" in events[2]["reason"]
    assert "judge.0          serving" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    episode = lines(tmp_path / "episodes.jsonl")[0]
    assert all(text in page for text in ("replicas of judge", "did not start", "verdict of judge"))
    assert episode["rewards"] == {"judge": len(episode["verdicts"]["judge"])}
