"""What the service's child processes have in common."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from starlette.exceptions import HTTPException

_SECRETS = ("OTX_OPT_TOKEN", "OTX_OPT_DATABASE_URL", "PGPASSWORD")
_READING_SECONDS = 2 * 3600


def child_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error", "PYTHONUTF8": "1"}
    return quiet | {name: value for name, value in os.environ.items() if name not in _SECRETS}


def read_in_child(module: str, file: IO[bytes], arguments: list[str]) -> dict[str, Any]:
    """A user's file is read in a process of its own, since that needs torch or OpenVINO, which it may crash."""
    file.flush()
    file.seek(0)
    command = child_command(module, *arguments)
    try:
        done = subprocess.run(
            command, stdin=file, capture_output=True, env=child_environment(), timeout=_READING_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise HTTPException(413, f"Reading this file took more than {_READING_SECONDS // 3600} hours.") from error
    if done.returncode:
        logging.getLogger("otx_opt_api").error(
            "%s ended with status %d: %s", module, done.returncode, done.stderr[-2000:]
        )
        raise HTTPException(422, "Reading this file crashed. It is damaged, or too large for the server's memory.")
    found = json.loads(done.stdout.splitlines()[-1])
    if "refusal" in found:
        raise HTTPException(found["status"], found["refusal"])
    return found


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
