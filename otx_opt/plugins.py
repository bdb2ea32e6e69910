"""Tasks and modifiers are found through entry points. Listing them imports none."""

from contextlib import suppress
from importlib.metadata import entry_points
from typing import Any

from otx_opt.errors import InputError, first_line, unknown_name


class Registry:
    def __init__(self, kind: str, group: str) -> None:
        self._kind = kind
        self._group = group

    def names(self) -> list[str]:
        return sorted(entry_points(group=self._group).names)

    def load(self, name: str) -> Any:
        found = entry_points(group=self._group)
        if name not in found.names:
            raise InputError(unknown_name(self._kind, name, found.names))
        try:
            return found[name].load()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The {self._kind} '{name}' ({found[name].value}) failed to import: {first_line(error)}"
            ) from error

    def loadable(self) -> dict[str, Any]:
        """All that import, by name."""
        loaded = {}
        for name in self.names():
            with suppress(InputError):
                loaded[name] = self.load(name)
        return loaded


TASKS = Registry("task", "otx_opt.tasks")
USUAL_TASK = "classification"
MODIFIERS = Registry("modifier", "otx_opt.modifiers")


def task_descriptions() -> dict[str, str]:
    """The first line of each task's docstring, or why it cannot be loaded."""

    def description(name: str) -> str:
        try:
            return (TASKS.load(name).__doc__ or "").strip().partition("\n")[0]
        except InputError as error:
            return str(error)

    return {name: description(name) for name in TASKS.names()}
