"""What a program or a notebook has let go of is closed, and what it still holds is not."""

import contextlib
import signal
import subprocess
import sys

import pytest

from rlmesh import ConfigError
from rlmesh.run.lifetime import Lifetime, release_folder

# Each cell is run by IPython, and is followed by the names that are closed after it.
NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell('''
import json
from rlmesh.run.lifetime import Lifetime
closed = []
class Run:
    def __init__(self, name):
        Lifetime(self, lambda: closed.append(name)).begin(self)
    def train(self):
        raise KeyboardInterrupt
''')
for cell, closed in [
    ("run = Run('plain')", []),
    ("run = Run('shown')", ["plain"]),
    ("run", []),
    ("run = Run('interrupted')", ["shown"]),
    ("run.train()", []),
    ("run = Run('named')", ["interrupted"]),
    ("other = run; run = Run('listed')", []),
    ("kept = {'runs': [run]}; run = Run('in a module')", []),
    ("json.kept = run; run = Run('last')", []),
    ("del kept, other", ["listed", "named"]),
]:
    shell.run_cell(cell, store_history=True)
    assert shell.user_ns["closed"] == closed, (cell, shell.user_ns["closed"])
    shell.user_ns["closed"].clear()
"""


class Owner:
    pass


def test_in_ipython_only_what_the_user_still_holds_stays_open(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_folder_is_not_taken_from_a_run_that_is_training_or_could_not_resume(tmp_path):
    owner, closed, resumable = Owner(), [], []
    lifetime = Lifetime(owner, lambda: closed.append(1), tmp_path, lambda: bool(resumable))
    with pytest.raises(ConfigError, match="checkpoint_every=0"):
        release_folder(tmp_path)
    resumable.append(True)
    with lifetime.busy():
        release_folder(tmp_path)
    release_folder(tmp_path / "other")
    assert closed == []
    release_folder(tmp_path / "other" / "..")
    del owner
    assert closed == [1]


def test_a_second_sigterm_does_not_interrupt_the_closing():
    saved = []

    def close():
        signal.raise_signal(signal.SIGTERM)
        saved.append(True)

    owner = Owner()
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            Lifetime(owner, close).close()
    finally:
        handler = signal.signal(signal.SIGTERM, usual_handler)
    assert saved
    assert handler is signal.default_int_handler
