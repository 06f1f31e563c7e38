"""What the command lines share: choosing a config, the exit status, and the signals."""

import argparse
import gc
import inspect
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rlmesh.config.flags import apply_flags
from rlmesh.config.registry import load_config, registered, started_from
from rlmesh.config.schema import Config
from rlmesh.console import outlive_readers
from rlmesh.errors import ConfigError, RunError

logger = logging.getLogger("rlmesh")

_OWN_FLAGS = ("--config", "--list", "--dry-run")


class ConfigCommand(NamedTuple):
    """A command that takes --config, --list, --dry-run, and a flag for each field of a config."""

    prog: str
    help: str
    run: Callable[[Config], None]
    dry_run: Callable[[Config], None]

    def __call__(self, arguments: Sequence[str] | None) -> None:
        parser = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        parser.add_argument("--config")
        parser.add_argument("--list", action="store_true")
        parser.add_argument("--dry-run", "--dry_run", action="store_true")
        options, flags = parser.parse_known_args(arguments)
        if options.list:
            for name, function in sorted(registered(options.config or "").items()):
                summary, _, _ = (inspect.getdoc(function) or "").partition("\n")
                logger.info(f"{name:<43} {summary}")
            return
        # Without a config, --help shows the defaults, and a mistyped --config is named as such.
        config = load_config(options.config) if options.config else Config(model="", task=None)
        config = apply_flags(config, flags, f"{self.prog} --config NAME", self.help, _OWN_FLAGS)
        if not options.config:
            raise ConfigError(
                "choose a run with --config NAME or --config FILE.py:FUNCTION; see --list"
            )
        if options.dry_run:
            self.dry_run(config)
        else:
            with started_from(options.config):
                self.run(config)


def exit_status(command: Callable[[], None]) -> int:
    """Run a command, log its error if it has one, and return its exit status.

    That is 0 when it is done, 1 for a failed run, 2 for a bad config or input, and 130 after an
    interrupt.
    """
    outlive_readers()
    try:
        command()
    except (ConfigError, RunError, OSError) as error:
        logger.error(error)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        logger.error("interrupted")
        return 130
    return 0


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from a block's imports, of whose time it would take a quarter."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def handle_signals() -> None:
    """Make SIGTERM and SIGHUP end the command as Ctrl-C does."""
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as for a shell's background job
        signal.signal(signal.SIGINT, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _interrupt)


def _interrupt(*_: object) -> None:
    """Turn the first signal into a KeyboardInterrupt, after which a run saves and exits.

    A further Ctrl-C exits at once, which harms no checkpoint and leaves no process. A further
    SIGTERM or SIGHUP is ignored: some schedulers send two, as a closing terminal does.
    """
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt
