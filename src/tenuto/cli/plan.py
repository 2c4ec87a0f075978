"""`tenuto plan`."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tenuto.api.display import Display, printable
from tenuto.cli.layout import wrapped
from tenuto.cli.options import Json, argument, option, with_load_options
from tenuto.core.errors import SettingsError
from tenuto.core.options import Limits, LoadOptions

if TYPE_CHECKING:
    from tenuto.hardware.machine import Machine

_FRESH_SECONDS = 600


@with_load_options
def command(
    model: Annotated[str | None, argument("MODEL", "Here or not: only its header is read.")] = None,
    quant: Annotated[str | None, option("--quant TYPE", "As for `tenuto pull`.")] = None,
    parallel: Annotated[
        int, option("--parallel N", "Conversations at once, each with its context.")
    ] = 1,
    machine_file: Annotated[
        Path | None, option("--machine FILE", "Plan for a machine in a TOML file.")
    ] = None,
    describe: Annotated[
        bool, option("--describe", "Print only the machine, as a file for --machine.")
    ] = False,
    as_json: Json = False,
    *,
    load_options: LoadOptions,
) -> None:
    """Say whether a model fits, where it goes, and how fast it will be."""
    from tenuto.diagnose.plan import summary
    from tenuto.diagnose.plan.headers import find_subject
    from tenuto.hardware.machine_file import describe_machine, read_machine
    from tenuto.hosting.performance import this_machine
    from tenuto.hosting.performance.advice import advise
    from tenuto.memory import planner

    parallel = Limits(parallel=parallel).parallel
    if machine_file and load_options.rpc:
        raise SettingsError("--rpc asks real workers, and --machine is not real. Give only one.")
    described = read_machine(machine_file) if machine_file else None
    if describe:
        print(printable(describe_machine(described or _this_machine(load_options))))
        return
    if model is None:
        raise SettingsError("Name a model, as in `tenuto plan smollm2:1.7b`, or add --describe.")
    with Display() as report:
        subject = find_subject(model, quant, report)
    options = replace(load_options, context=load_options.context or subject.context)
    options = options if described else this_machine.respecting(options)
    plan_on = partial(
        planner.plan,
        subject.header,
        options=options,
        parallel=parallel,
        encoder_bytes=subject.encoder_bytes,
    )
    result = plan_on(described or _this_machine(options))
    if not described and result.forecast.speed.missing_bytes():
        result = plan_on(this_machine.with_disk(result.machine, subject.header))
    advice = [*filter(None, [subject.obstacle]), *advise(result)]
    elsewhere = described is not None
    if as_json:
        print(
            json.dumps(summary.as_json(subject.name, result, advice, elsewhere=elsewhere), indent=2)
        )
    else:
        print(
            printable(_as_text(summary.as_rows(subject.name, result, elsewhere=elsewhere), advice))
        )


def _this_machine(options: LoadOptions) -> "Machine":
    from tenuto.backend.devices import devices
    from tenuto.hosting.performance.this_machine import measured, read_this_machine

    return measured(read_this_machine(tuple(devices(options.rpc))), _FRESH_SECONDS)


def _as_text(rows: list[tuple[str, str]], advice: list[str]) -> str:
    width = max(len(label) for label, _ in rows) + 2
    lines = [wrapped(text, label.ljust(width)) for label, text in rows]
    return "\n".join([*lines, *[""] * bool(advice), *(wrapped(text, "- ") for text in advice)])
