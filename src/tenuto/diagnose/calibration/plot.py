"""The trade between speed and quality, as a picture."""

from pathlib import Path

from tenuto.core.errors import SettingsError
from tenuto.core.files import StrPath, atomic_write, check_replaceable, expand
from tenuto.diagnose.calibration.findings import Findings
from tenuto.diagnose.calibration.rows import Kind

SUFFIXES = (".png", ".svg")

_TICKS = (0.1, 0.2, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MARKERS = {Kind.LARGE: "s", Kind.LOOKUP: "^", Kind.DRAFT: "D", Kind.CASCADE: "o", Kind.SMALL: "v"}


def check_plot(path: StrPath) -> None:
    # matplotlib puts its address in the metadata of a PNG and of an SVG.
    check_replaceable(path, "a plot", lambda start: b"matplotlib.org" in start)
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise SettingsError(
            '--plot needs the extra "plots". In Tenuto\'s folder, run: pip install ".[plots]"'
        ) from error


def save_plot(findings: Findings, path: StrPath) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure((9, 4.8), dpi=150, layout="constrained")
    axes = figure.subplots()
    recommendation, baseline = findings.recommendation, findings.rows[0]
    for row in findings.rows:
        (ratio, low, high), quality = row.speedup(baseline), 100 * row.quality(baseline)
        spread = [[ratio - low], [high - ratio]] if len(row.runs) > 1 else None
        marker, name = _MARKERS[row.condition.kind], row.condition.name
        axes.errorbar(ratio, quality, xerr=spread, fmt=marker, capsize=3, elinewidth=1, label=name)
        if recommendation.pays and row is recommendation.best:
            axes.plot(ratio, quality, "ko", fillstyle="none", markersize=16, label="recommended")
    bound = 100 * findings.least_quality
    axes.axhline(bound, color="grey", linestyle="--", linewidth=1, label="quality bound")
    axes.set_title(
        f"{Path(findings.large).name} with {Path(findings.small).name}", parse_math=False
    )
    axes.set_xscale("log")  # the small model alone is far to the right of the rest
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([], minor=True)
    low, high = axes.get_xlim()
    axes.set_xticks([tick for tick in _TICKS if low <= tick <= high])
    axes.set_xlabel("Speed, in times the large model's alone (with 80% intervals)")
    axes.set_ylabel("Quality, as the large model judges it (%)")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=expand(path).suffix[1:].lower())
