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

from otx_opt_api.schemas import FieldProblem, Invalid

_SECRETS = ("OTX_OPT_TOKEN", "OTX_OPT_DATABASE_URL", "PGPASSWORD")
_READING_SECONDS = 2 * 3600


def child_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder off the import path.
    return [sys.executable, "-P", "-m", module, *arguments]


def child_environment() -> dict[str, str]:
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error", "PYTHONUTF8": "1"}
    return quiet | {name: value for name, value in os.environ.items() if name not in _SECRETS}


def read_in_child(
    module: str, arguments: list[str], file: IO[bytes] | bytes = b"", seconds: float = _READING_SECONDS
) -> dict[str, Any]:
    """A user's file is read in a process of its own, since that needs torch or OpenVINO, which it may crash."""
    if not isinstance(file, bytes):
        file.flush()
        file.seek(0)
    given: dict[str, Any] = {"input": file} if isinstance(file, bytes) else {"stdin": file}
    try:
        done = subprocess.run(
            child_command(module, *arguments), **given, capture_output=True, env=child_environment(), timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        raise HTTPException(413, f"Reading this file took more than {seconds / 60:.0f} minutes.") from error
    if done.returncode:
        logging.getLogger("otx_opt_api").error(
            "%s ended with status %d: %s", module, done.returncode, done.stderr[-2000:]
        )
        raise HTTPException(422, "Reading this file crashed. It is damaged, or too large for the server's memory.")
    found = json.loads(done.stdout.splitlines()[-1])
    if "refusal" in found:
        if "field" in found:
            raise Invalid([FieldProblem(message=found["refusal"], **found)])
        raise HTTPException(found["status"], found["refusal"])
    return found


def give_way() -> None:
    """Lets the server have the CPU first, and makes this process the one to go when memory runs out."""
    os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
