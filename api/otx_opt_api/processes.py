"""What the service's child processes have in common."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_SECRETS = ("OTX_OPT_TOKEN", "OTX_OPT_DATABASE_URL", "PGPASSWORD")


def child_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error", "PYTHONUTF8": "1"}
    return quiet | {name: value for name, value in os.environ.items() if name not in _SECRETS}


def give_way() -> None:
    """Lets the server have the CPU first, and makes this process the one to go when memory runs out."""
    os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def without_paths(text: str, folders: dict[Path, str]) -> str:
    """Users know their files by the names that they gave them."""
    for folder, name in folders.items():
        text = text.replace(f"{folder}/", "").replace(str(folder), name)
    return text.encode(errors="replace").decode().replace("\0", "")
