"""What to recommend, as a pure function of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenuto.diagnose.calibration.rows import Kind, Row

LEAST_PROMPTS = 2  # one says nothing about the noise
_LEAST_GAIN = 1.05  # less is not worth a second model's memory
_CHEAP = 0.2  # of the large model's time for a token
_LOSSLESS = (Kind.LARGE, Kind.LOOKUP, Kind.DRAFT)


@dataclass(frozen=True, slots=True)
class Recommendation:
    pays: bool | None  # None: too little was measured to tell
    best: Row | None  # if the pair does not pay, the fastest that is good enough all the same
    text: str


def decide(rows: Sequence[Row], quality: float) -> Recommendation:
    """`rows` are in the order of their conditions. `quality` is the least that a cascade keeps."""
    baseline = rows[0]
    if len(baseline.runs) < LEAST_PROMPTS:
        way_out = "Allow more --seconds, or fewer --max-tokens."
        return Recommendation(None, None, f"Too few prompts were answered to tell. {way_out}")
    alone, lossless = _fastest(_of(rows, Kind.LARGE, Kind.LOOKUP)), _fastest(_of(rows, *_LOSSLESS))
    cascades = _of(rows, Kind.CASCADE)
    good = [row for row in cascades if not _flaw(row, baseline, quality)]
    poor = [row for row in cascades if row not in good and _clearly_beats(row, lossless)]
    passed_over = ""
    if row := poor and _fastest(poor):
        passed_over = f'"{row.condition.name}" is faster, but {_flaw(row, baseline, quality)}.'
    if winners := [r for r in good if _clearly_beats(r, lossless) and _clearly_beats(r, alone)]:
        best = _fastest(winners)
        text = (
            f"The pair pays as a cascade. {_gain(best, baseline, lossless)} It changes the text, "
            f"at a quality of {best.quality(baseline):.1%} (the bound is {100 * quality:g}%)."
        )
        return Recommendation(True, best, text)
    if _clearly_beats(lossless, alone):
        text = (
            f"The pair pays as a draft, which changes no text. {_gain(lossless, baseline, alone)} "
            f"{passed_over or 'No cascade is clearly faster.'}"
        )
        return Recommendation(True, lossless, text)
    best = _fastest([lossless, *good])
    sentences = (_finding(best, alone), _reason(rows), passed_over, _advice(rows))
    return Recommendation(False, best, " ".join(filter(None, sentences)))


def _of(rows: Sequence[Row], *kinds: Kind) -> list[Row]:
    return [row for row in rows if row.condition.kind in kinds]


def _fastest(rows: Sequence[Row]) -> Row:
    return max(rows, key=lambda row: row.tokens_per_second)


def _clearly_beats(row: Row, other: Row) -> bool:
    speedup = row.speedup(other)
    return speedup.value >= _LEAST_GAIN and speedup.low > 1


def _flaw(row: Row, baseline: Row, quality: float) -> str | None:
    if row.is_less_often_right(baseline):
        return "it gets fewer answers right"
    if (kept := row.quality(baseline)) < quality:
        return f"its quality of {kept:.1%} is below the {100 * quality:g}% of --quality"
    return None


def _gain(row: Row, *others: Row) -> str:
    ratios = {
        f'{row.speedup(o).value:.2f} times as fast as "{o.condition.name}"': 0 for o in others
    }
    return f'"{row.condition.name}" is {", and ".join(ratios)}.'


def _finding(best: Row, alone: Row) -> str:
    if best.speedup(alone).value < _LEAST_GAIN:
        return "This pair does not pay on this machine."
    return (
        f"This pair does not clearly pay. {_gain(best, alone)} That is within the noise, which "
        "more --seconds and --prompts would narrow."
    )


def _reason(rows: Sequence[Row]) -> str:
    figures = (
        f"The small model takes {_cost(rows):.0%} of the large one's time for a token, and "
        f"{rows[-1].first_choice:.0%} of its tokens are the large one's first choice."
    )
    if _share_a_tokenizer(rows):
        return figures
    return f"{figures} Their tokenizers differ, so it drafts less well, and a cascade is unchecked."


def _advice(rows: Sequence[Row]) -> str:
    if not _share_a_tokenizer(rows):
        other = "a small model of the large one's family"
    elif _cost(rows) > _CHEAP:
        other = f"a pair further apart in size, where the small one takes under {_CHEAP:.0%}"
    else:
        other = "a small model that is trained more like the large one, or your own --prompts"
    return f"Use the large model by itself, or try {other}."


def _share_a_tokenizer(rows: Sequence[Row]) -> bool:
    rules = (row.condition.team.cascade for row in _of(rows, Kind.CASCADE))
    return any(rule and rule.plausibility for rule in rules)


def _cost(rows: Sequence[Row]) -> float:
    return rows[0].speedup(rows[-1]).value
