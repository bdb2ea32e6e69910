"""The command line. Commands import their work when they run, so that --help is instant."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import traceback

import typer

from otx_opt.cli import conversion, inspection, jobs, remote, service, training
from otx_opt.errors import JobCancelled, OtxOptError, first_line

_OBJECTS_PER_COLLECTION = 100_000
_VERBOSE_HELP = "With --verbose, any command shows the libraries' logs, and the traceback of an error."

app = typer.Typer(
    help="The fastest OpenVINO model that keeps your accuracy budget.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    jobs.optimize,
    inspection.evaluate,
    inspection.predict,
    jobs.pick,
    conversion.export,
    training.run,
    conversion.transform,
    service.serve,
    service.worker,
    remote.submit,
    inspection.presets,
    inspection.tasks,
    jobs.demo,
):
    app.command(epilog=_VERBOSE_HELP)(command)
app.add_typer(remote.jobs, name="jobs")
app.add_typer(remote.uploads, name="uploads")
app.add_typer(service.tokens, name="tokens")
app.add_typer(inspection.recipe, name="recipe")


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class's name may be past what the terminal can show
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The libraries make millions of lasting objects as they are imported. The collector would go through them again
    # and again, and once more at the exit.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    if verbose := "--verbose" in sys.argv:
        logging.getLogger("otx_opt").setLevel(logging.DEBUG)
    try:
        app([each for each in sys.argv[1:] if each != "--verbose"])
    except Exception as error:
        if verbose:
            traceback.print_exc()
        if isinstance(error, OtxOptError):
            print(f"{'' if isinstance(error, JobCancelled) else 'Error: '}{error}", file=sys.stderr)
            sys.exit(error.exit_status)
        hint = "" if verbose else " (--verbose shows where)"
        print(f"Error: {type(error).__name__}: {first_line(error)}{hint}", file=sys.stderr)
        sys.exit(1)
