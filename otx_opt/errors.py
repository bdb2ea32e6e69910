"""Everything that otx-opt raises, with the exit status that the CLI gives it.

OtxOptError
├── InputError     2    the request cannot work as it stands
├── BudgetNotMet   3    no model is both within the budget and faster
├── JobCancelled   130
└── JobFailed      1    the request looked right, and the work went wrong
"""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otx_opt.entities.report import Report


NOTHING_TO_SCORE = "Without labels, only the result of a job can be scored: against its original. Give its folder."


class OtxOptError(Exception):
    exit_status = 1


class InputError(OtxOptError):
    exit_status = 2
    about: str | None = None
    """The input at fault, if that is known: `model`, `weights`, `data`, `recipe`, or an option's dotted key."""
    fitting_models: Sequence[str] = ()
    """For weights that do not fit their model."""


class BudgetNotMet(OtxOptError):
    """`report` is None only when time ran out before the original model was scored."""

    exit_status = 3

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class JobCancelled(OtxOptError):
    exit_status = 130


class JobFailed(OtxOptError):
    pass


class DiskFull(JobFailed, OSError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.ENOSPC


@contextmanager
def concerning(what: str) -> Iterator[None]:
    """Says what an `InputError` in the block is `about`, unless it knows better."""
    try:
        yield
    except InputError as error:
        error.about = error.about or what
        raise


def some_of(names: Iterable[object], limit: int = 8) -> str:
    """The first few of a list that may be long, for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """A message for a misspelt name, with the nearest valid one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name[:200], names, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    listing = f" Valid: {some_of(names, 12)}." if len(names) <= 12 or not nearest else ""
    return f"Unknown {kind} '{name}'.{hint}{listing}"


def require_extra(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if not find_spec(package)]:
        raise InputError(f"This needs {missing[0]}. Install otx-opt with its [{extra}] extra.")


def refuse_sparsezoo(source: object) -> None:
    if str(source).lower().startswith("zoo:"):
        raise InputError(
            f"{source} is a SparseZoo stub, and SparseZoo has closed. Give your own copy of the file. "
            "Weights may also be on the Hugging Face Hub: hf:OWNER/NAME or hf:OWNER/NAME/FILE."
        )


def first_line(error: BaseException) -> str:
    """The gist of a library's error, which may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # OpenVINO opens its messages with the source lines that they passed through.
    lines = [line for line in lines if not line.startswith(("Exception from ", "Check '"))] or lines
    return lines[0][:300] if lines else type(error).__name__
