"""The end of a driver's process."""

import subprocess
import sys

# As Python exits, an actor's thread is kept busy for longer than Monarch waits for it.
BUSY_AT_EXIT = """
import atexit, threading, time
from monarch.actor import this_host
from rlmesh.mesh.shutdown import shut_down_patiently_at_exit

def work():
    time.sleep(4)
    print("the thread has finished", flush=True)

this_host()
shut_down_patiently_at_exit()
thread = next(t for t in threading.enumerate() if t.name == "monarch-actor-event-loop")
atexit.register(thread._monarch_actor_event_loop.call_soon_threadsafe, work)
"""


def test_python_outlasts_a_slow_thread_of_monarchs():
    command = [sys.executable, "-c", BUSY_AT_EXIT]
    driver = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (driver.returncode, driver.stdout) == (0, "the thread has finished\n"), driver.stderr
