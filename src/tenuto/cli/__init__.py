"""The `tenuto` command. Its modules defer their heavy imports, so that `--help` is quick."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Annotated, NoReturn

import typer

from tenuto import __version__
from tenuto.api.display import never_silent, printable
from tenuto.cli.suggesting import what_to_run
from tenuto.core.errors import TenutoError, UnknownNameError

# In the order of `--help`. Each is the function `command` in the module of that name.
COMMANDS = (
    "run", "serve", "launch", "pull", "list", "show", "cp", "create", "rm", "ps", "stop",
    "cache", "plan", "doctor", "bench", "calibrate", "speak", "worker",
)  # fmt: skip
_OLLAMAS = {"ls": "list", "start": "serve"}


def make_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(overview)
    for name in names:
        app.command(name)(import_module(f"tenuto.cli.{name}").command)
    return app


def overview(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", "-v", help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language models on your own machine. To start: tenuto run smollm2:360m"""
    if version:
        print(f"tenuto {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
    else:
        context.with_resource(never_silent())


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command. A failure that the user can act on is a short message, not a traceback."""
    _prepare_output()
    if arguments is None:
        arguments = sys.argv[1:]
        _own_process()
    arguments = _as_ours(arguments)
    # Typer builds a validator for every option of every command that it knows.
    app = make_app([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)
    try:
        # On Windows, Typer would take a prompt's * and ? for file patterns, even within quotes.
        status = app(arguments, "tenuto", standalone_mode=False, windows_expand_args=False)
        print(end="", flush=True)
    except typer.TyperException as error:
        status = _fail(f"{error.format_message()}\nAdd --help to see the usage.", error.exit_code)
    except UnknownNameError as error:
        status = _fail(f"{error}\n\n{what_to_run()}")
    except TenutoError as error:
        status = _fail(str(error))
    except MemoryError:
        status = _fail("Out of memory. Use a smaller model or context, or close other programs.")
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        _drop_unwritable_output()
        status = 1 if isinstance(error, BrokenPipeError) else _fail(f"{error}.")
    sys.exit(status or 0)


def _as_ours(arguments: Sequence[str]) -> list[str]:
    """Ollama's other spellings."""
    match arguments:
        case ["help", *command]:
            return [*_as_ours(command[:1]), "--help"]
        case [command, *rest]:
            return [_OLLAMAS.get(command, command), *rest]
    return []


def _own_process() -> None:
    """For a process that runs nothing but this command."""
    # NumPy would start a spinning thread on each core, for products that we never ask of it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Imports make no garbage. Looking for it takes a tenth of a start, and as much at the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # We use the binding's C functions, and none of the classes that it imports with them.
    sys.modules.setdefault("llama_cpp.llama", ModuleType("llama_cpp.llama"))


def _prepare_output() -> None:
    """A character that the encoding lacks is replaced. Windows would give a pipe a code page."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        legacy = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
        sys.stdout.reconfigure(encoding="utf-8" if legacy else None, errors="replace")


def _fail(message: str, status: int = 1) -> int:
    print(f"Error: {printable(message)}", file=sys.stderr)
    return status


def _drop_unwritable_output() -> None:
    """Python flushes standard output as it exits, and would report the same failure again."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
