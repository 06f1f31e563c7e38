"""Close an experiment or a session when its program has let go of it, or ends.

A notebook's set-up cell is often run again, and nothing closes what it made the last time.
"""

import atexit
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlmesh.errors import ConfigError
from rlmesh.run import notebook

logger = logging.getLogger(__name__)

# The garbage collector may interrupt a thread that holds a lock which the closing needs.
_COLLECTOR_WAIT_S = 60

_open: list["Lifetime"] = []


class Lifetime:
    """Calls `close` once: when asked to, when nothing refers to `owner` any more, or at exit."""

    def __init__(
        self,
        owner: object,
        close: Callable[[], None],
        folder: Path | None = None,
        is_resumable: Callable[[], bool] = lambda: True,
    ) -> None:
        """Neither function may refer to `owner`.

        `folder` is the run folder that it holds, and `is_resumable` tells whether closing it now
        would leave all of its steps in a checkpoint.
        """
        self.is_closed = False
        self._close = close
        self._folder = folder
        self._is_resumable = is_resumable
        self._num_users = 0
        self._closing = threading.RLock()
        self._finalizer = weakref.finalize(owner, self._close_abandoned)
        self._finalizer.atexit = False  # that would be after Monarch has shut down
        _open.append(self)

    def begin(self, owner: object) -> None:
        """Note that the owner's meshes are up, and that the program now gets hold of it."""
        atexit.register(self.close)  # after Monarch's own handler, so that it runs before it
        notebook.when_unnamed(owner, self._close_unless_busy)

    def close(self) -> None:
        """Close the owner. If another thread is doing that, wait for it."""
        with _despite_sigterm(), self._closing:
            if self.is_closed:
                return
            self.is_closed = True
            self._finalizer.detach()
            try:
                self._close()
            finally:
                atexit.unregister(self.close)
                _open.remove(self)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep any other thread from closing the owner unasked during the block."""
        self._num_users += 1
        try:
            yield
        finally:
            self._num_users -= 1

    def _close_unless_busy(self) -> None:
        if not self.is_closed and not self._num_users:
            self._close_abandoned()

    def _close_abandoned(self) -> None:
        """Close on a new thread, as this one may be the event loop's, which the closing needs."""
        name = "a session" if self._folder is None else f"the experiment in {self._folder}"
        logger.info(f"Closing {name}, which the program no longer holds.")
        thread = threading.Thread(target=self.close, daemon=True)
        thread.start()
        if threading.current_thread() is threading.main_thread():
            thread.join(_COLLECTOR_WAIT_S)


@contextmanager
def _despite_sigterm() -> Iterator[None]:
    """Keep a second SIGTERM from interrupting the save, in a script that takes it for Ctrl-C.

    A scheduler may signal both the driver and its workers, which pass theirs on.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def release_folder(out: str | Path | None) -> None:
    """Close this process's experiment in the folder `out`, which saves its steps for the next.

    One that is training on another thread is left alone.
    """
    if out is None:
        return
    folder = Path(out).expanduser().resolve()
    for earlier in list(_open):
        if earlier._folder != folder or earlier._num_users:
            continue
        if not earlier.is_closed:
            if not earlier._is_resumable():
                raise ConfigError(
                    f"out={str(out)!r} is in use by an earlier experiment of this process, whose "
                    "steps could not be resumed, as it has checkpoint_every=0; go on with that "
                    "one, or choose another out"
                )
            logger.info(f"Closing the earlier experiment in {folder}, to go on from it.")
        earlier.close()


def has_open_meshes() -> bool:
    """Tell whether an experiment or a session of this process is open, and so holds memory."""
    return bool(_open)
