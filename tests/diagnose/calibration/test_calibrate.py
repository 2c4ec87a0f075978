"""That the command runs and does its sums. How fast anything is, it alone says."""

import json
import math
import sys
from itertools import count

import pytest

import tenuto
from support import tiny as tiny_models
from tenuto.cli import main
from tenuto.core.events import ignore
from tenuto.core.messages import parse_messages
from tenuto.core.options import LoadOptions
from tenuto.diagnose.calibration.outputs import check_outputs
from tenuto.diagnose.calibration.pair import Pair, Task, load_pair
from tenuto.diagnose.calibration.prompts import Problem
from tenuto.diagnose.calibration.rows import conditions
from tenuto.store import Store
from tenuto.store.team_file import read_team

pytestmark = pytest.mark.usefixtures("guesses")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny_models.write_tiny(tmp_path_factory.mktemp("pair") / "small.gguf", seed=1)


@pytest.fixture
def calibrate(tiny, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "asked.jsonl").write_text('{"prompt": "Why?", "answer": "no such answer"}')

    def run(*arguments):
        usual = [tiny(), "--small", small, "--prompts=asked.jsonl", "--max-tokens=4"]
        with pytest.raises(SystemExit) as ended:
            main(["calibrate", *map(str, [*usual, "--seconds=1e6", "--threads=1", *arguments])])
        return ended.value.code, *capsys.readouterr()

    return run


def end_at(monkeypatch, answers, error):
    calls, run = count(), Pair.run

    def until(*arguments):
        if next(calls) == answers:
            raise error
        return run(*arguments)

    monkeypatch.setattr(Pair, "run", until)


def test_every_row_is_measured_and_the_files_are_written(calibrate, tiny, tmp_path):
    status, out, _ = calibrate("--json", "--output=team.toml", "--plot=trade.svg")
    check_outputs("team.toml", "trade.svg")  # a second run may replace them
    found = json.loads(out)
    rows = {row["name"]: row for row in found["rows"]}
    assert (status, found["prompts"], len(rows)) == (0, 5, 8)
    for name in ("large alone", "lookup", "draft"):
        assert [rows[name][key] for key in ("small_share", "first_choice", "quality")] == [0, 1, 1]
    assert rows["small alone"]["small_share"] == 1 > rows["small alone"]["quality"]
    assert rows["draft"]["right"]["of"] == 1  # a repeat is no further evidence
    team = read_team("team.toml")
    assert team.model == str(tiny())
    assert tenuto.core.team.as_json(team.settings) == rows[found["best"]]["settings"]
    assert "small alone" in (tmp_path / "trade.svg").read_text()


def test_the_score_is_the_large_models_own_and_only_its_reading_is_left_out(tiny, small):
    asked = {"max_tokens": 70, "temperature": 1.0, "seed": 3}  # more than a step has rows
    task = Task(Problem(parse_messages("Why?")), **asked)
    Store().pull(small, name="wee")
    with load_pair(str(tiny()), "wee", LoadOptions(threads=1), ignore) as pair:
        assert (pair.large, pair.small) == (str(tiny()), "wee")
        # Where random weights end an answer depends on the processor's last bits.
        pair._model.defaults = pair._model.defaults.updated({"ignore_eos": True})
        baseline, *_, alone = conditions(
            pair.large, pair.small, tokenizers_differ=False, unchecked=False
        )
        score = pair.run(baseline, task, math.inf).score
        own = pair._model.chat("Why?", cascade=False, top_logprobs=1, **asked).result().logprobs

        replies, chat = [], pair._model.chat
        pair._model.chat = lambda *a, **k: replies.append(chat(*a, **k)) or replies[-1]
        for condition in (baseline, alone, alone):
            pair.run(condition, task, math.inf)
        large, *smalls = (reply.result().timings for reply in replies[1::2])
    assert (large.prompt_n, [timings.cache_n for timings in smalls]) == (1, [0, 0])
    assert score.tokens == len(own) == 70
    assert 0 < score.first_choices == sum(one.token == one.top[0].token for one in own) < 70
    assert score.logprob == pytest.approx(sum(one.logprob for one in own))
    assert score.regret == pytest.approx(sum(one.top[0].logprob - one.logprob for one in own))


@pytest.mark.parametrize(("error", "expected"), [(KeyboardInterrupt, 130), (TimeoutError, 0)])
def test_an_early_end_reports_the_whole_prompts(error, expected, calibrate, monkeypatch):
    end_at(monkeypatch, 2 * 8 + 3, error)
    status, out, _ = calibrate()
    assert status == expected and "prompts 2," in out and "small alone" in out


def test_half_a_prompt_is_shown_and_replaces_no_team(calibrate, monkeypatch, tmp_path):
    (tmp_path / "team.toml").write_text(
        earlier := "# The row of `tenuto calibrate`, which measured:"
    )
    end_at(monkeypatch, 2, KeyboardInterrupt)
    _, out, _ = calibrate("--output=team.toml")
    assert "lookup" in out and "draft" not in out and "Too few prompts" in out
    assert (tmp_path / "team.toml").read_text() == earlier


def test_no_answer_in_time(calibrate, monkeypatch):
    end_at(monkeypatch, 0, TimeoutError)
    status, _, err = calibrate()
    assert status == 1 and "Allow more --seconds" in err


def test_different_tokenizers_and_a_prompt_that_is_too_long(calibrate, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "SPECIAL", ["<odd>", *tiny_models.SPECIAL[1:]])
    tiny_models.write_tiny(tmp_path / "tokenizers_differ.gguf", seed=1)
    (tmp_path / "asked.txt").write_text("Why?\n" + "long " * 200)
    _, out, err = calibrate("--small=tokenizers_differ.gguf", "--prompts=asked.txt", "--json")
    found = json.loads(out)
    kinds = [row["kind"] for row in found["rows"]]
    assert kinds == ["large", "lookup", "draft", "cascade", "cascade", "small"]
    assert (found["small"], found["prompts"]) == (str(tmp_path / "tokenizers_differ.gguf"), 3)
    assert err.count("different tokenizers") == 1 and "Leaving out a prompt" in err


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--quality=90", "from 0 to 1"),
        ("--seconds=nan", "--seconds must be"),
        ("--max-tokens=0", "--max-tokens must be"),
        ("--prompts=absent.txt", "Cannot read"),
        ("--output=asked.jsonl", "must end in .toml"),
        ("--output=absent/team.toml", "Cannot write"),
        ("--plot=trade.bmp", ".png or .svg"),
        ("--plot=absent/trade.png", "Cannot write"),
        ("--plot=trade.png", 'the extra "plots"'),
    ],
)
def test_a_mistake_does_not_wait_for_the_models(argument, cause, calibrate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = calibrate("--small=absent.gguf", argument)
    assert status == 1 and cause in err


def test_what_is_no_pair(calibrate, tiny, small, tmp_path):
    (tmp_path / "team.toml").write_text(f"model = '{small}'")
    assert "the same model" in calibrate("--small", tiny())[2]
    assert "is a team" in calibrate("--small=team.toml")[2]
