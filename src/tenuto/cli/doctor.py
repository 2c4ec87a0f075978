"""`tenuto doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from tenuto.api.display import Display
from tenuto.cli.layout import print_report, wrapped
from tenuto.cli.options import Json, argument, with_load_options
from tenuto.core.options import LoadOptions

if TYPE_CHECKING:
    from tenuto.diagnose.doctor import Diagnosis


@with_load_options.without("prompt_cache")
def command(
    model: Annotated[str | None, argument("MODEL", "Also run this one for a few seconds.")] = None,
    as_json: Json = False,
    *,
    load_options: LoadOptions,
) -> None:
    """Say what makes this machine or a model slow, and what to do about it."""
    from tenuto.diagnose.doctor import examine

    with Display() as report:
        diagnosis = examine(model, load_options, report)
    facts = {
        "findings": [asdict(finding) for finding in diagnosis.findings],
        "tokens_per_second": diagnosis.tokens_per_second,
        "expected_tokens_per_second": diagnosis.expected_tokens_per_second,
    }
    print_report(as_json, facts, _as_text(diagnosis))


def _as_text(diagnosis: "Diagnosis") -> str:
    from tenuto.hosting.performance.advice import format_speed

    machine = diagnosis.machine
    lines = [f"{machine.name}, {machine.cores} cores", str(machine.memory)]
    if diagnosis.tokens_per_second and diagnosis.expected_tokens_per_second:
        speeds = diagnosis.expected_tokens_per_second, diagnosis.tokens_per_second
        lines.append("Expected {}, and got {}.".format(*map(format_speed, speeds)))
    for rank, finding in enumerate(diagnosis.findings, 1):
        cost = f" (about {finding.slowdown:.1f} times as slow)" if finding.slowdown else ""
        lines += ["", f"{rank}. {finding.title}{cost}", wrapped(finding.evidence, "   ")]
        lines.append(f"   Fix: {finding.fix}")  # unbroken, since it may hold a command
    if not diagnosis.findings:
        more = " `tenuto doctor MODEL` also times a model." * (not diagnosis.tokens_per_second)
        lines += ["", f"Found nothing that costs speed.{more}"]
    return "\n".join(lines)
