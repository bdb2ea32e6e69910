"""The model names that each task knows. Listing them needs torch, so a child process does it, once per installation."""

import hashlib
import json
import subprocess
import sys
import threading
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path

from otx_opt.errors import first_line
from otx_opt.files import atomic_path
from otx_opt.plugins import TASKS
from otx_opt_api.processes import child_command, child_environment, give_way


class Catalog:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._lock = threading.Lock()

    def models(self, task: str) -> list[str]:
        with self._lock:
            return self._by_task.get(task, [])

    def prepare_in_background(self) -> None:
        threading.Thread(target=self.models, args=("",), daemon=True).start()

    @cached_property
    def _by_task(self) -> dict[str, list[str]]:
        installed = repr([TASKS.names(), sorted(f"{each.name} {each.version}" for each in distributions())])
        file = self._data_dir / "cache" / f"models-{hashlib.sha256(installed.encode()).hexdigest()[:16]}.json"
        if not file.exists():
            listed = subprocess.run(
                child_command(__name__), stdout=subprocess.PIPE, env=child_environment(), check=True
            )
            with atomic_path(file) as staging:
                staging.write_bytes(listed.stdout.splitlines()[-1])
        return json.loads(file.read_bytes())


def main() -> None:
    give_way()
    by_task = {}
    for name in TASKS.names():
        try:
            by_task[name] = TASKS.load(name).known_models()
        except Exception as error:  # a broken plugin must not take the others with it
            print(f"The task '{name}' lists no models: {first_line(error)}", file=sys.stderr)
    print(json.dumps(by_task))


if __name__ == "__main__":
    main()
