import os
import subprocess
import sys

import pytest

# It counts how often threads sleep, and times nothing.
PROGRAM = """
import os, resource, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import torch
from rlmesh.mesh.spinning import spin_only_on_free_cores, without_spinning

values = torch.ones(1 << 17)

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(40):
        until = time.thread_time() + 3e-4
        while time.thread_time() < until:
            pass
        values.mul_(1)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

def num_threads():
    return len(os.listdir("/proc/self/task"))

sleeps()
alone = num_threads()
with without_spinning():
    assert num_threads() == alone + 3
    assert sleeps() >= 30
while num_threads() > alone:
    time.sleep(0.01)

spin_only_on_free_cores()
busy = "import os\\nwhile os.getppid() == %d: pass" % os.getpid()
rivals = [subprocess.Popen([sys.executable, "-c", busy]) for _ in range(2)]
while num_threads() < alone + 4:
    sleeps()
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one thread waits for no other")
def test_threads_sleep_between_operations_once_other_processes_want_their_cores():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, timeout=120, check=True)
