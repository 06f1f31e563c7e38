"""Temporary folders that do not outlast a worker, however it ends."""

import secrets
import subprocess
import tempfile
from pathlib import Path

_parent: Path | None = None  # in a worker, the folder that its guard removes


def reserve() -> Path:
    """Have this process and its forks make their folders in one, and return its path."""
    global _parent
    _parent = Path(tempfile.gettempdir(), f"rlmesh-{secrets.token_hex(8)}")
    return _parent


def make() -> Path:
    """Make a folder that only this user can enter."""
    if _parent is not None:
        _parent.mkdir(0o700, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="rlmesh-", dir=_parent))


def remove(folder: Path) -> None:
    """Delete a folder, whatever its depth and its modes, and follow no link in it."""
    if folder.exists():
        script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, folder], stderr=subprocess.DEVNULL, env={})
