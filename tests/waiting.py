"""Wait for what another process or thread brings about."""

import time


def wait_until(holds, timeout_s=120):
    """Return the first true value of `holds()`."""
    deadline = time.monotonic() + timeout_s
    while not (result := holds()):
        assert time.monotonic() < deadline, f"it did not come about in {timeout_s} s"
        time.sleep(0.1)
    return result
