"""A signal reaches a caller that is waiting for the driver's event loop."""

import asyncio
import signal
import threading

import pytest

from rlmesh.run.calling import blocking
from rlmesh.run.event_loop import EventLoopThread


class Owner:
    def __init__(self):
        self._events = EventLoopThread()
        self.released = threading.Event()
        self.has_ended = False

    def _check_open(self):
        pass

    async def work_async(self):
        await asyncio.sleep(0.2)  # by when the caller is waiting
        signal.raise_signal(signal.SIGUSR1)  # which goes to this thread, and wakes no other
        await asyncio.to_thread(self.released.wait, 10)
        self.has_ended = True

    work = blocking(work_async)

    def run(self):
        self._events.run(self.work_async())


@pytest.fixture
def owner():
    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    owner = Owner()
    yield owner
    owner.released.set()
    owner._events.stop()
    signal.signal(signal.SIGUSR1, handler)


@pytest.mark.parametrize("call", [Owner.run, Owner.work])
def test_a_signal_that_does_not_wake_the_caller_interrupts_it_before_the_work_ends(owner, call):
    with pytest.raises(KeyboardInterrupt):
        call(owner)
    assert not owner.has_ended


def test_the_works_own_timeout_is_raised(owner):
    with pytest.raises(TimeoutError):
        owner._events.run(asyncio.wait_for(asyncio.sleep(60), 0.25))
