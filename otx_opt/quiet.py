"""Keeps the libraries' progress bars, logs and warnings out of the user's terminal."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import rich


def is_verbose() -> bool:
    return logging.getLogger("otx_opt").isEnabledFor(logging.DEBUG)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Does nothing while the `otx_opt` logger is at DEBUG level, as `--verbose` sets it."""
    if is_verbose():
        yield
        return
    # NNCF draws on rich's global console, and has no switch for that.
    console = rich.get_console()
    console_state = console.__dict__
    rich.reconfigure(quiet=True, force_terminal=False, force_jupyter=False)
    try:
        with warnings.catch_warnings(action="ignore"), errors_only("torch.utils.cpp_extension"):
            yield
    finally:
        console.__dict__ = console_state


@contextmanager
def errors_only(logger_name: str) -> Iterator[None]:
    """For NNCF, enter this after importing it: it sets its logger up on import."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    if not is_verbose():
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
