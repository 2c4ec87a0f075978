"""What a calibration found, as text and as data."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tenuto.core.team import as_json
from tenuto.diagnose.calibration.recommendation import Recommendation, decide
from tenuto.diagnose.calibration.rows import Row, share

_HEADINGS = ("", "tokens/s", "ratio (range)", "by small", "first choice", "perplexity", "quality")
_WIDTH = 96


@dataclass(frozen=True)
class Findings:
    large: str
    small: str
    threads: int
    max_tokens: int
    temperature: float
    least_quality: float
    interrupted: bool
    rows: Sequence[Row]

    @property
    def recommendation(self) -> Recommendation:
        return decide(self.rows, self.least_quality)

    def as_text(self) -> str:
        runs = self.rows[0].runs
        setup = (
            f"large {self.large}, small {self.small}, threads {self.threads}, prompts {len(runs)}, "
            f"max tokens {self.max_tokens}, temperature {self.temperature:g}"
        )
        paragraphs = [self.recommendation.text]
        if cut := sum(run.cut and run.right is not None for run in runs):
            paragraphs.append(
                f"{cut} of the large model's marked answers were cut short. Raise --max-tokens."
            )
        wrapped = (textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in paragraphs)
        return "\n\n".join([setup, _table(self.rows), *wrapped])

    def as_data(self) -> dict[str, Any]:
        recommendation, baseline = self.recommendation, self.rows[0]
        return vars(self) | {
            "rows": [_data(row, baseline) for row in self.rows],
            "prompts": len(baseline.runs),
            "pays": recommendation.pays,
            "best": recommendation.best and recommendation.best.condition.name,
            "verdict": recommendation.text,
        }


def _table(rows: Sequence[Row]) -> str:
    headings = [*_HEADINGS, *(["right (95% interval)"] if rows[0].marks else [])]
    lines = [headings, *(_cells(row, rows[0]) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in lines
    )


def _data(row: Row, baseline: Row) -> dict[str, Any]:
    speedup, marks = row.speedup(baseline), row.marks
    right = {"count": sum(marks), "of": len(marks), "interval": share(marks)[1:]} if marks else None
    return {
        "name": row.condition.name,
        "kind": row.condition.kind,
        "settings": as_json(row.condition.team.settings),
        "tokens_per_second": row.tokens_per_second,
        "ratio": speedup.value,
        "ratio_range": speedup[1:] if len(row.runs) > 1 else None,
        "small_share": row.small_share,
        "first_choice": row.first_choice,
        "perplexity": row.perplexity,
        "quality": row.quality(baseline),
        "right": right,
        "cut": sum(run.cut for run in row.runs),
    }


def _cells(row: Row, baseline: Row) -> list[str]:
    ratio, low, high = row.speedup(baseline)
    spread = f"({low:.2f}-{high:.2f})" if len(row.runs) > 1 and row is not baseline else ""
    cells = [
        row.condition.name,
        f"{row.tokens_per_second:.1f}",
        f"{ratio:.2f} {spread:11}",
        f"{row.small_share:.0%}",
        f"{row.first_choice:.1%}",
        f"{row.perplexity:.2f}",
        f"{row.quality(baseline):.1%}",
    ]
    if marks := row.marks:
        _, low, high = share(marks)
        cells.append(f"{sum(marks)} of {len(marks)} ({low:.0%}-{high:.0%})")
    return cells
