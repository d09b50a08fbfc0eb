"""The `fewmax` command: parsing and printing only. Commands import torch when they run."""

import atexit
import gc
import logging
import os
import signal
import sys
import time
import warnings
from typing import Annotated

import typer

from fewmax import __version__
from fewmax._app.system import launched_rank
from fewmax._errors import InputError, naming_flags
from fewmax.cli import demo, lm, status, vectors
from fewmax.cli.output import note, printable

SECONDS_FOR_THE_FIRST_RANK = 10

app = typer.Typer(
    help="Train over large vocabularies at the cost of a few sampled words.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(lm.app, name="lm")
app.add_typer(vectors.app, name="vectors")
app.command()(demo.demo)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fewmax {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    invocation: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    if launched_rank():  # only the first rank prints
        return
    invocation.with_resource(status.showing())
    if sys.stderr and sys.stderr.isatty():
        logging.getLogger("fewmax").setLevel(logging.INFO)
        logging.getLogger("fewmax").addFilter(_announce_compilation)
        invocation.call_on_close(lambda: logging.getLogger("fewmax").setLevel(logging.NOTSET))


def _announce_compilation(_record: logging.LogRecord) -> bool:
    logging.getLogger("fewmax").setLevel(logging.NOTSET)  # one line, and not one for each kernel
    note("compiling the kernels, which later runs find on disk")
    return False


def _skip_last_collection() -> None:
    """The collection at exit takes 0.3 s with Numba. Triton needs it, or reports leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _show_warning(message: Warning | str, *_place: object) -> None:
    note(f"fewmax: warning: {printable(' '.join(str(message).splitlines()))}")


def main() -> None:
    # Huge pages for torch's large tensors: faulting in its logits slows the full softmax badly.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if hasattr(sys.stdout, "reconfigure"):  # a word that the terminal lacks must not end the run
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(100_000)  # frequent collections take a third of the time of imports
    atexit.register(_skip_last_collection)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to clean up
    try:
        with naming_flags(), warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            app(prog_name="fewmax")
    except (InputError, OSError) as error:
        if launched_rank():  # so that an error on every rank is printed once, by the first
            time.sleep(SECONDS_FOR_THE_FIRST_RANK)
        note(f"fewmax: {printable(str(error))}")
        sys.exit(1)
    except MemoryError:
        note("fewmax: the machine ran out of memory; use a smaller model or file")
        sys.exit(1)
