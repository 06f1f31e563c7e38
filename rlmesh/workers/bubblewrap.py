"""What a sandboxed program sees, as a command line for bubblewrap."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlmesh.errors import ConfigError

WORK = "scratch"
_OPT_OUT = "RLMESH_UNSAFE_NO_SANDBOX"
HOW_TO_OPT_OUT = f"To run programs with your own files and network all the same, set {_OPT_OUT}=1"

# A sandbox's folders, and where its programs see them. Only the last is not theirs to write to.
_WRITABLE = {WORK: "/scratch", "tmp": "/tmp", "shm": "/dev/shm"}
_PROGRAMS = "programs"
# Not all of /usr, nor of Python's prefix: a project may lie in /usr/src, or around its venv.
_PREFIXES = ("/", "/usr", "/usr/local", sys.base_prefix, sys.prefix)
_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
_OTHERS = ("/usr/share", "/etc/alternatives", "/etc/ld.so.cache")
_READABLE = (*(str(Path(prefix, part)) for prefix in _PREFIXES for part in _PARTS), *_OTHERS)
_NOBODY = 65534


def is_opted_out() -> bool:
    return os.environ.get(_OPT_OUT) == "1"


def find() -> str:
    """Return the path of bubblewrap's program, or raise ConfigError."""
    if program := shutil.which("bwrap"):
        return program
    raise ConfigError(
        "a sandbox needs bubblewrap. Install it with `sudo apt-get install bubblewrap` or "
        f"`sudo dnf install bubblewrap`. {HOW_TO_OPT_OUT}"
    )


def prepare(root: Path) -> None:
    """Make a sandbox's folders in `root`."""
    for name in (*_WRITABLE, _PROGRAMS):
        (root / name).mkdir()
        (root / name).chmod(0o755)


def variables(root: Path) -> dict[str, str]:
    """Return all the environment variables that a program gets."""
    work = str(root / WORK) if is_opted_out() else _WRITABLE[WORK]
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": work,
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",  # so that a set prints the same in every run
        "PYTHONUNBUFFERED": "1",  # so that a program that is killed has shown how far it came
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPATH": work,
        "OMP_NUM_THREADS": "1",
    }


def python_command(root: Path, code: str) -> list[str]:
    """Save a program where the sandbox can only read it, and return the command that runs it."""
    saved = root / _PROGRAMS / "main.py"
    saved.write_bytes(code.encode(errors="replace"))
    saved.chmod(0o644)
    return [sys.executable, str(saved) if is_opted_out() else f"/{_PROGRAMS}/{saved.name}"]


def confined(
    command: Sequence[str], root: Path, memory_bytes: int, max_processes: int
) -> list[str]:
    """Return the command that runs `command` in the sandbox whose folders are in `root`."""
    limits = ["prlimit", f"--data={memory_bytes}", f"--fsize={memory_bytes}", "--core=0"]
    if is_opted_out():  # where the limit on processes would count all of the user's
        return [*limits, "--", *command]
    line = [find(), "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    line += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts"]
    line += ["--unshare-cgroup-try", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for name, place in _WRITABLE.items():
        line += ["--bind", str(root / name), place]
    line += ["--ro-bind", str(root / _PROGRAMS), f"/{_PROGRAMS}"]
    for link in _links_to_python():
        line += ["--dir", str(link.parent), "--symlink", str(link.resolve()), str(link)]
    for path in dict.fromkeys(_READABLE):
        line += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
    line += ["--remount-ro", "/dev", "--remount-ro", "/"]
    # A user namespace of its own makes the limit on processes count this sandbox's alone.
    if os.getuid():
        line += ["--unshare-user", "--chdir", _WRITABLE[WORK], "--"]
    else:  # Linux exempts root from that limit, so the program runs as another user
        _chown_to_nobody(root)
        line += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--"]
        line += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        line += ["unshare", "--user", f"--wd={_WRITABLE[WORK]}"]
    return [*line, *limits, f"--nproc={max_processes}", "--", *command]


def _links_to_python() -> Iterator[Path]:
    """Yield the links on the way to Python that a program would lack, as in ~/.local/bin."""
    path = Path(sys.executable)
    while path.is_symlink():
        if not any(map(path.is_relative_to, _READABLE)):
            yield path
        path = Path(os.path.normpath(path.parent / path.readlink()))


def _chown_to_nobody(root: Path) -> None:
    """Make the writable folders and what root has put into them the sandbox's user's."""
    folders = [root / name for name in _WRITABLE]
    while folders:
        folder = folders.pop()
        os.chown(folder, _NOBODY, _NOBODY, follow_symlinks=False)
        for entry in os.scandir(folder):
            if entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry.path))
            else:
                os.chown(entry.path, _NOBODY, _NOBODY, follow_symlinks=False)
