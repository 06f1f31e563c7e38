"""The memory that is free on this host. Importing this does not load torch."""

from pathlib import Path

import psutil


def free_host_bytes() -> int:
    """Return the host's available memory, within a container's limit, which psutil does not see."""
    available = psutil.virtual_memory().available
    cgroup = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        limit = int((cgroup / "memory.max").read_text())
        unreclaimable = int(usage["anon"]) + int(usage["shmem"])
    except (OSError, ValueError, KeyError):
        return available
    return min(available, limit - unreclaimable)
