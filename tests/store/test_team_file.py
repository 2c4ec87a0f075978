from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.ggufs import write_gguf
from tenuto.core.errors import SettingsError
from tenuto.core.team import Specialist, Team
from tenuto.store.team_file import read_team, write_team

SAMPLES = Path(__file__).parents[2] / "examples/teams"
TEXT = """\
model = "big"
draft = "ngram"

[cascade]
small = "small"
threshold = 0.8

[[specialist]]
model = "sums"
topic = "math"
"""
TEAM = Team(
    ["small", "big"], threshold=0.8, draft="ngram", specialists=[Specialist("sums", "math")]
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "team.toml"


def test_the_samples_are_what_their_names_say():
    teams = {path.stem: read_team(path) for path in SAMPLES.glob("*.toml")}
    code, cooking = teams.pop("specialists").specialists
    assert (code.topic, cooking.topic, len(cooking.examples)) == ("code", None, 5)
    assert teams == {
        "draft": Team("smollm2:1.7b", draft="smollm2:135m"),
        "cascade": Team(["smollm2:135m", "smollm2:1.7b"]),
        "tiers": Team(["smollm2:135m", "smollm2:360m", "smollm2:1.7b"]),
    }


@pytest.mark.parametrize(
    "data",
    [
        ('version = "1"\n' + TEXT).replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("model", "Model").replace("cascade", "CASCADE").encode(),
        TEXT.replace("[[specialist]]", "[specialist]").encode(),
        TEXT.replace("[[specialist]]", "[[specialists]]").encode(),
        TEXT.replace("[cascade]", "[[cascade]]").encode(),
        TEXT.replace('"small"', '[" small "]').replace("0.8", '"0.8"').encode(),
        TEXT.replace('"math"', '"Maths"').replace("ngram", "NGram").encode(),
        TEXT.replace('draft = "ngram"\n\n[cascade]', '[cascade]\ndraft = "ngram"').encode(),
        (TEXT.replace('draft = "ngram"', "version = 1") + 'draft = "ngram"').encode(),
    ],
    ids=range(11),
)
def test_what_was_evidently_meant_is_read(path, data):
    path.write_bytes(data)
    assert read_team(path) == TEAM


def test_a_draft_in_place_of_the_cascades_keys_makes_no_cascade(path):
    path.write_text('model = "big"\n[cascade]\ndraft = "small"')
    assert read_team(path) == Team("big", draft="small")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.8", "80", "For 80%, write 0.8"),
        ("0.8", "-1", "threshold must be a number from 0 to 1"),
        ("0.8", "nan", "threshold must be a number from 0 to 1"),
        ("0.8", "0,8", "not TOML.*line 6.* in 'threshold = 0,8'"),
        (" 0.8", "\xa00.8", r"in 'threshold =\\xa00.8'"),
        ("threshold", "treshold", "no key 'treshold'. Did you mean threshold"),
        ("[cascade]", "[casade]", "Did you mean cascade"),
        ("[cascade]", "", r"small belongs to a cascade. Put it below a line \[cascade\]"),
        ("small =", "model =", "Put the main model above that line"),
        ('small = "small"', "", "needs small ="),
        ('"small"', "[]", "small must be a model's name or path"),
        ('model = "big"', "", "a team needs model ="),
        ('"big"', '["a", "b"]', "model must be a model's name or path"),
        ('"big"', '"my model"', "not a model reference"),
        ('"big"', r'"C:\Users\big.gguf"', "backslashes in 'single' ones"),
        ('"big"', '"team.toml"', "one cannot name another"),
        ('"sums"', '"other.TOML"', "one cannot name another"),
        ('"math"', '"law"', "needs a topic .math or code., or examples"),
        ("threshold = 0.8", 'draft = "off"', "draft is given twice"),
        ('draft = "ngram"', "version = 2\nnovelty = 1", "version 2 needs a newer Tenuto. Upgrade"),
    ],
)
def test_a_mistake_is_named_with_its_file(path, old, new, message):
    path.write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(SettingsError, match=f"team.toml.*{message}"):
        read_team(path)


def test_paths_start_at_the_file_or_at_home(tmp_path, home):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    write_gguf(folder / "bare")
    text = 'model = "très gros.gguf"\ndraft = "~/d.gguf"\n[cascade]\nsmall = ["bare", "org/repo"]'
    (folder / "team.toml").write_text(text, encoding="utf-8")
    assert read_team(folder / "team.toml") == Team(
        [folder / "bare", "org/repo", folder / "très gros.gguf"], draft=home.parent / "d.gguf"
    )


def test_written_paths_lead_to_the_same_files_and_move_with_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old").mkdir()
    write_team("old/team.toml", Team(["old/small.gguf", "big.gguf"]))
    new = Path("old").rename("new").absolute()
    assert read_team("new/team.toml") == Team([new / "small.gguf", tmp_path / "big.gguf"])


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(), st.text(), st.floats(0, 1))
def test_any_text_survives_writing(path, comment, text, threshold):
    specialist = Specialist("cook", text, (f'a\x7f\0"\\\r\n🎉{text}', "b"))
    team = Team(["a", "b", "c"], threshold=threshold, draft="off", specialists=[specialist])
    write_team(path, team, f"\x7f\0{comment}\nmodel = 1")
    assert read_team(path) == team
    assert b"\nversion = 1\n" in path.read_bytes()


@pytest.mark.parametrize(
    ("team", "message"),
    [
        (Team(["a", "b"], route=lambda step: 0), "cannot hold a route"),
        (Team("a", specialists=[Specialist("b", examples=("\ud800",))]), "not valid Unicode"),
        (Team("other.toml"), "one cannot name another"),
    ],
)
def test_what_cannot_be_written_leaves_the_file_alone(path, team, message):
    path.write_text(TEXT)
    with pytest.raises(SettingsError, match=message):
        write_team(path, team)
    assert path.read_text() == TEXT
