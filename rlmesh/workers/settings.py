"""Settings of a worker's process that one call may change, and that would make the next fail."""

import contextlib
import os
import sys
from pathlib import Path


class ProcessSettings:
    """The working directory and the recursion limit, as they are when this is created."""

    def __init__(self) -> None:
        self._recursion_limit = sys.getrecursionlimit()
        self._directory: Path | None = None
        with contextlib.suppress(OSError):  # it may have been deleted
            self._directory = Path.cwd()

    def restore(self) -> None:
        """Go back to the directory, and undo a lowering of the limit.

        A raised limit stays, since a module that a call has imported may rely on it.
        """
        sys.setrecursionlimit(max(sys.getrecursionlimit(), self._recursion_limit))
        if self._directory is not None:
            with contextlib.suppress(OSError):
                os.chdir(self._directory)
