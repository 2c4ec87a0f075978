import math

import pytest

from tenuto.diagnose.calibration.findings import Findings
from tenuto.diagnose.calibration.outputs import save_team
from tenuto.diagnose.calibration.recommendation import decide
from tenuto.diagnose.calibration.rows import Row, Run, Score, conditions, share
from tenuto.store.team_file import read_team

STRICT, USUAL, LOOSE = 3, 4, 5  # the cascades' places
QUALITIES = (1, 1, 1, 0.97, 0.9, 0.8, 0.5)
DRIFT = (1, 2, 0.5, 1.5)  # of the whole machine, from prompt to prompt


def rows_of(*speeds, qualities=QUALITIES, tokenizers_differ=False, rights=None, drift=DRIFT):
    """A speed is one for all prompts, or one for each."""
    rows, named = (
        [],
        conditions("big:1b", "wee", tokenizers_differ=tokenizers_differ, unchecked=False),
    )
    for place, (condition, speed, quality) in enumerate(zip(named, speeds, qualities, strict=True)):
        score = Score(100, round(100 * quality), -50, -100 * math.log(quality))
        each = speed if isinstance(speed, tuple) else (speed,) * len(drift)
        right = None if rights is None else rights[place]
        runs = [Run(a * b, 0.5, score, right) for a, b in zip(each, drift, strict=True)]
        rows.append(Row(condition, runs))
    return rows


@pytest.mark.parametrize(
    ("quality", "place"), [(0.7, LOOSE), (0.85, USUAL), (0.95, STRICT), (1, 2)]
)
def test_the_fastest_that_keeps_the_quality_is_chosen(quality, place):
    rows = rows_of(10, 11, 14, 16, 18, 20, 70)
    verdict = decide(rows, quality)
    assert verdict.pays and verdict.best is rows[place]
    assert f"{rows[place].tokens_per_second / rows[0].tokens_per_second:.2f} times" in verdict.text


@pytest.mark.parametrize("cascade", [14.5, (12, 26, 12, 22)], ids=["slight", "noisy"])
def test_a_cascade_must_clearly_beat_the_draft(cascade):
    rows = rows_of(10, 11, 14, 13, cascade, 13, 70)
    verdict = decide(rows, 0.85)
    assert verdict.best is rows[2] and "No cascade is clearly faster" in verdict.text


def test_a_cascade_that_is_passed_over_is_named_with_its_flaw():
    assert "80.0% is below the 85%" in decide(rows_of(10, 11, 14, 14, 14, 20, 70), 0.85).text
    rows = rows_of(10, 11, 14, 14, 20, 14, 70, rights=[True] * 4 + [False] * 3)
    verdict = decide(rows, 0.85)
    assert verdict.best is rows[2] and "fewer answers right" in verdict.text


@pytest.mark.parametrize(
    ("small", "cost", "advice"), [(20, "50%", "further apart"), (100, "10%", "trained more like")]
)
def test_a_pair_that_does_not_pay_is_told_why(small, cost, advice):
    rows = rows_of(10, 12, 11, 9, 9, 9, small)
    verdict = decide(rows, 0.85)
    assert verdict.pays is False and verdict.best is rows[1]
    for part in ("does not pay", f"takes {cost}", "50% of its tokens", advice):
        assert part in verdict.text


def test_a_draft_that_only_beats_a_slow_lookup_does_not_pay():
    assert decide(rows_of(10, 8, 10, 9, 9, 9, 20), 0.85).pays is False


def test_a_gain_within_the_noise_is_called_that():
    verdict = decide(rows_of(10, 10, (8, 18, 9, 16), 9, 9, 9, 70), 0.85)
    assert verdict.pays is False and "within the noise" in verdict.text


def test_different_tokenizers():
    rows = rows_of(
        10, 11, 11, 9, 10, 30, qualities=(1, 1, 1, 0.9, 0.7, 0.4), tokenizers_differ=True
    )
    assert "tokenizers differ" in decide(rows, 0.85).text


def test_one_prompt_decides_nothing():
    verdict = decide(rows_of(10, 11, 14, 16, 18, 20, 70, drift=[1]), 0.85)
    assert (verdict.pays, verdict.best) == (None, None)


def test_intervals():
    slow, fast, *_ = rows_of(10, (10, 40), 1, 1, 1, 1, 1, drift=(1, 3))
    assert fast.speedup(slow) == pytest.approx((2, 2 / 2**3.08, 2 * 2**3.08))
    assert share([True] * 8 + [False] * 2) == pytest.approx((0.8, 0.490, 0.943), abs=1e-3)
    assert share([False] * 3) == pytest.approx((0, 0, 0.5615), abs=1e-3)


def findings(*speeds):
    return Findings("big:1b", "wee", 2, 64, 0, 0.85, False, rows_of(*speeds))


def test_the_team_file_holds_what_was_measured_and_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "big-1b-with-wee.toml").write_text("mine")
    found = findings(10, 11, 14, 16, 18, 20, 70)
    assert (path := save_team(found, None)) == "big-1b-with-wee-2.toml"
    assert read_team(path) == found.rows[USUAL].condition.team
    assert "1.80 (1.80-1.80)" in (tmp_path / path).read_text()
    assert (tmp_path / "big-1b-with-wee.toml").read_text() == "mine"


def test_a_pair_that_does_not_pay_is_written_only_on_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = findings(10, 12, 11, 9, 9, 9, 20)
    assert save_team(found, None) is None and not any(tmp_path.iterdir())
    assert read_team(save_team(found, "asked.toml")).settings == {"draft": "ngram"}
