"""`tenuto calibrate`."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from tenuto.cli.options import Json, with_load_options
from tenuto.core import checks
from tenuto.core.options import LoadOptions

if TYPE_CHECKING:
    from tenuto.diagnose.calibration.findings import Findings


def _file(help_text: str) -> Any:
    return Option(metavar="FILE", help=help_text)


@with_load_options
def calibrate(
    large: Annotated[str, Argument(help="The main model's name, path or URL.")],
    small: Annotated[str, Option(metavar="MODEL", help="A smaller one, best of the same family.")],
    prompts: Annotated[str | None, _file("Your own: one on each line, CSV or JSONL.")] = None,
    seconds: Annotated[float, Option(metavar="N", help="The most time to measure for.")] = 180,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="Of an answer. Default: what the time allows.")
    ] = None,
    temperature: Annotated[float, Option(metavar="T", help="Of the answers.")] = 0,
    quality: Annotated[
        float, Option(metavar="SHARE", help="The least that a cascade must keep, from 0 to 1.")
    ] = 0.9,
    output: Annotated[str | None, _file("The team file. Default: named after the models.")] = None,
    plot: Annotated[str | None, _file("Draw speed against quality, as PNG or SVG.")] = None,
    *,
    load_options: LoadOptions,
    as_json: Json = False,
) -> None:
    """Measure what a smaller model does for a larger one, and write their team file."""
    from tenuto.api.display import Display
    from tenuto.diagnose.calibration.outputs import check_outputs
    from tenuto.diagnose.calibration.pair import load_pair
    from tenuto.diagnose.calibration.prompts import BUILT_IN, read_prompts
    from tenuto.diagnose.calibration.trial import Schedule, Trial

    checks.number("--quality", quality, 0, 1)
    asked = BUILT_IN if prompts is None else read_prompts(prompts)
    plan = Schedule(asked, seconds, max_tokens, temperature)
    check_outputs(output, plot)
    with Display() as display, load_pair(large, small, load_options, display) as pair:
        findings = Trial(pair, plan, display).measure(quality)
    _deliver(findings, output, plot, as_json)
    if findings.interrupted:
        raise Exit(130)


def _deliver(findings: "Findings", output: str | None, plot: str | None, as_json: bool) -> None:
    """The figures are printed even if a file cannot be written."""
    from tenuto.api.display import printable
    from tenuto.diagnose.calibration.outputs import save_team
    from tenuto.diagnose.calibration.plot import save_plot

    team_file = None
    try:
        team_file = save_team(findings, output)
        if plot:
            save_plot(findings, plot)
    finally:
        if as_json:
            print(json.dumps(findings.as_data() | {"team_file": team_file}, indent=2))
        else:
            print(printable(f"{findings.as_text()}\n\n{_what_was_written(team_file)}"))


def _what_was_written(team_file: str | None) -> str:
    if team_file is None:
        return "No team file was written."
    quoted = f'"{team_file}"' if sys.platform == "win32" else shlex.quote(team_file)
    return f"Wrote {team_file}. To use it: tenuto run {quoted}"
