"""`tenuto calibrate`."""

import shlex
import sys
from typing import Annotated, Any

from typer import Argument, Exit

from tenuto.api.display import Display
from tenuto.cli.layout import print_report
from tenuto.cli.options import Json, option, with_load_options
from tenuto.core import checks
from tenuto.core.options import LoadOptions


def _file(help_text: str) -> Any:
    return option("FILE", help_text)


@with_load_options.without("prompt_cache")
def command(
    large: Annotated[str, Argument(help="The main model's name, path or URL.")],
    small: Annotated[str, option("MODEL", "A smaller one, best of the same family.")],
    prompts: Annotated[str | None, _file("Your own: one on each line, CSV or JSONL.")] = None,
    seconds: Annotated[float, option("N", "The most time to measure for.")] = 180,
    max_tokens: Annotated[
        int | None, option("N", "Of an answer. Default: what the time allows.")
    ] = None,
    temperature: Annotated[float, option("T", "Of the answers.")] = 0,
    quality: Annotated[
        float, option("SHARE", "The least that a cascade must keep, from 0 to 1.")
    ] = 0.9,
    output: Annotated[str | None, _file("The team file. Default: named after the models.")] = None,
    plot: Annotated[str | None, _file("Draw speed against quality, as PNG or SVG.")] = None,
    *,
    load_options: LoadOptions,
    as_json: Json = False,
) -> None:
    """Measure what a smaller model does for a larger one, and write their team file."""
    from tenuto.diagnose.calibration.experiment import Experiment, ExperimentOptions
    from tenuto.diagnose.calibration.outputs import check_outputs, save_team
    from tenuto.diagnose.calibration.pair import load_pair
    from tenuto.diagnose.calibration.plot import save_plot
    from tenuto.diagnose.calibration.prompts import BUILT_IN, read_prompts

    checks.number("--quality", quality, 0, 1)
    asked = BUILT_IN if prompts is None else read_prompts(prompts)
    plan = ExperimentOptions(asked, seconds, max_tokens, temperature)
    check_outputs(output, plot)
    with Display() as display, load_pair(large, small, load_options, display) as pair:
        findings = Experiment(pair, plan, display).measure(quality)
    team_file = None
    try:
        team_file = save_team(findings, output)
        if plot:
            save_plot(findings, plot)
    finally:  # the figures are printed even if a file cannot be written
        text = f"{findings.as_text()}\n\n{_what_was_written(team_file)}"
        print_report(as_json, findings.as_data() | {"team_file": team_file}, text)
    if findings.interrupted:
        raise Exit(130)


def _what_was_written(team_file: str | None) -> str:
    if team_file is None:
        return "No team file was written."
    quoted = f'"{team_file}"' if sys.platform == "win32" else shlex.quote(team_file)
    return f"Wrote {team_file}. To use it: tenuto run {quoted}"
