"""Notice when a notebook has let go of an object, although IPython itself still refers to it.

IPython keeps every value that a cell has shown, and the frames of the last error or interrupt.
"""

import gc
import re
import sys
import weakref
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

_HISTORY_NAMES = re.compile(r"_{1,3}|_[0-9]+|_oh|Out")


def when_unnamed(value: object, callback: Callable[[], None]) -> None:
    """Call back after a cell that takes the last variable from `value`, if only IPython holds it.

    Outside of IPython this does nothing.
    """
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None:
        return
    reference = weakref.ref(value)
    was_named = False

    def after_cell(_: object) -> None:
        nonlocal was_named
        target = reference()
        if target is not None:
            is_named = any(variable is target for variable in _variables(shell))
            has_lost_name = was_named and not is_named
            was_named = is_named
            if not has_lost_name or _is_held(target, shell):
                return
        shell.events.unregister("post_run_cell", after_cell)
        callback()

    shell.events.register("post_run_cell", after_cell)


def _variables(shell: Any) -> list[object]:
    names = list(shell.user_ns.items())
    return [value for name, value in names if not _HISTORY_NAMES.fullmatch(str(name))]


def _is_held(target: object, shell: Any) -> bool:
    """Tell whether a variable or a module leads to `target`, other than through IPython's records.

    This may visit every object, which takes about a second.
    """
    records = (shell, shell.user_ns, shell.user_ns_hidden, shell.displayhook)
    seen = {*map(id, records), id(shell.history_manager.output_hist)}
    pending = [sys.modules, *_variables(shell)]
    while pending:
        value = pending.pop()
        if value is target:
            return True
        is_of_error = issubclass(type(value), BaseException | TracebackType | FrameType)
        if id(value) not in seen and not is_of_error:
            seen.add(id(value))
            pending += filter(gc.is_tracked, gc.get_referents(value))
    return False
