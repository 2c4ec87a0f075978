"""Writes commands.md from the command line's own definitions: python docs/commands.py"""

from pathlib import Path
from typing import Literal, get_args, get_origin

from typer import Typer
from typer.main import get_command

from tenuto.cli import make_app
from tenuto.cli.options import with_load_options

PAGE = Path(__file__).with_suffix(".md")

OPENING = """\
<!-- Written by `python docs/commands.py`, from the help texts in src/tenuto/cli. -->

# Commands

`tenuto COMMAND --help` says the same. Answers go to standard output, and progress to standard
error. The exit status is 0 for success, 1 for an error, 2 for a command line that could not be
parsed, and 130 after Ctrl-C.
"""


def page() -> str:
    commands, shared = get_command(make_app()).commands, _load_options()
    index = [
        (f"[`{name}`](#tenuto-{name})", _summary(command)) for name, command in commands.items()
    ]
    parts = [OPENING, _table("Command | Does", index)]
    for name, command in commands.items():
        parts += _section(name, command, shared)
    return "\n".join([*parts, "## Load options\n", _table("Option | Meaning", shared)])


def _load_options():
    @with_load_options
    def bare(load_options): ...

    alone = Typer(add_completion=False)
    alone.command()(bare)
    return [_row(option) for option in get_command(alone).params]


def _section(name, command, shared):
    rows = [_row(parameter) for parameter in command.params]
    arguments = [_argument(one) for one in command.params if one.param_type_name == "argument"]
    yield f"## tenuto {name}\n"
    yield f"```text\n{' '.join(['tenuto', name, *arguments])}\n```\n"
    yield f"{_summary(command)}\n"
    loads = set(shared) <= set(rows)
    yield _table("Given | Meaning", [row for row in rows if not (loads and row in shared)])
    if loads:
        yield "It also takes the [load options](#load-options).\n"


def _summary(command):
    return " ".join(command.help.split())


def _argument(argument):
    name = (argument.metavar or argument.name.upper()).removesuffix("...")
    name += "..." if argument.nargs != 1 else ""
    return name if argument.required else f"[{name}]"


def _row(parameter):
    meaning = parameter.help or ""
    if parameter.param_type_name == "argument":
        return f"`{_argument(parameter).strip('[]')}`", meaning
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return f"`{flags}`", meaning
    if parameter.required:
        meaning += " Required."
    elif parameter.default is not None:
        meaning += f" Default: {parameter.default}."
    return f"`{flags} {_value(parameter)}`", meaning


def _value(option):
    kind = option.type_descriptor.annotation
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return option.metavar or {int: "N", float: "X"}.get(kind, "TEXT")


def _table(heading, rows):
    lines = [heading, "--- | ---"]
    lines += [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "".join(f"| {line} |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
