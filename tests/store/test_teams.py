import json
from pathlib import Path

import pytest

from support.ggufs import gguf_bytes, write_gguf
from tenuto.cli import main
from tenuto.core.errors import ModelNotFoundError, SettingsError, StorageError
from tenuto.core.team import EMBEDDER, Cascade, Team, as_json
from tenuto.store import Store
from tenuto.store.definition import Definition

TEXT = """\
model = "big.gguf"
[cascade]
small = "small.gguf"
threshold = 0.5
plausibility = 0
"""
CASCADE = {"small": ["small"], "threshold": 0.5, "plausibility": 0}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("big", "small"):
        write_gguf(tmp_path / f"{name}.gguf")
    Path("duo.toml").write_text(TEXT)
    return tmp_path / "duo.toml"


@pytest.fixture
def tenuto(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(list(arguments))
        return capsys.readouterr()

    return run


def names(store):
    return [entry.name for entry in store.list()]


def test_a_file_is_its_main_model_with_other_parameters(store, path):
    entry = store.find("duo.toml")
    assert (entry.name, entry.parent, entry.path.name) == ("duo", "big", "big.gguf")
    assert entry.parameters == {"cascade": CASCADE | {"small": [str(path.parent / "small.gguf")]}}
    assert (store.resolve(path), names(store)) == (entry, [])


def test_only_resolve_pulls_the_main_model(store, registry, path):
    registry.publish("library/far:latest", model=gguf_bytes(), params=b'{"top_k": 3}')
    path.write_text('model = "far"\ndraft = "absent"')
    assert store.find(path) is None
    assert str(store.not_here(path)).startswith("far is not on this machine")
    assert store.resolve(path).parameters == {"top_k": 3, "draft": "absent"}


def test_a_missing_file_is_not_taken_for_a_name(store):
    with pytest.raises(StorageError, match=r"Cannot read .*dou\.toml"):
        store.resolve("dou.toml")


def test_a_team_object_keeps_its_route_and_is_not_stored(store):
    team = Team(["small.gguf", "big.gguf"], route=lambda step: 0)
    entry = store.resolve_team(team)
    assert (entry.name, entry.parameters, names(store)) == ("big", {"cascade": team.cascade}, [])
    with pytest.raises(SettingsError, match="route is code"):
        store.create("x", "big.gguf", Definition(parameters=team.settings))


def test_a_pull_stores_every_member_by_name(store, registry, hub, path):
    registry.publish("library/sums:latest", model=gguf_bytes())
    hub.publish(EMBEDDER, {"model-Q8_0.gguf": gguf_bytes()})
    path.write_text(TEXT + '[[specialist]]\nmodel = "sums:latest"\ntopic = "math"')
    store.pull("small.gguf", name="mine")
    store.pull(path)
    assert names(store) == ["big", "duo", "mine", EMBEDDER, "sums"]
    path.unlink()
    assert Store(names_only=True).find("duo").parameters == {
        "cascade": CASCADE | {"small": ["mine"]},
        "specialists": [{"model": "sums", "topic": "math", "examples": []}],
    }


@pytest.mark.parametrize("ref", ["duo.toml", "below/../duo.toml", "duo"])
def test_a_pull_after_an_edit_updates_the_team(store, path, ref):
    Path("below").mkdir()
    store.pull(path)
    path.write_text('model = "big.gguf"\ndraft = "small.gguf"')
    store.pull(ref)
    assert store.find("duo").parameters == {"draft": "small"}
    assert names(store) == ["big", "duo", "small"]


def test_a_server_never_reads_a_team_file(store, path):
    stored, server = store.pull(path), Store(names_only=True)
    path.write_text("not TOML")
    assert server.pull("duo") == stored
    for ref in ("duo.toml", "./duo.toml", "folder/duo.toml", str(path)):
        for use in (server.find, server.resolve, server.pull):
            with pytest.raises(SettingsError, match="not a model's name"):
                use(ref)


@pytest.mark.parametrize("name", ["big", "SMALL:latest"])
def test_a_team_cannot_push_out_a_member(store, path, name):
    before = [store.pull("big.gguf"), store.pull("small.gguf")]
    with pytest.raises(SettingsError, match="would be lost"):
        store.pull(path, name=name)
    assert store.list() == before


def test_nor_can_a_copy_or_a_file_that_is_named_like_one(store, path):
    assert store.pull(path.rename("big.toml")).name == "big-2"
    with pytest.raises(SettingsError, match="would be lost"):
        store.copy("big-2", "small")
    assert store.find("small").parameters == store.find("big").parameters == {}


def test_a_stored_team_can_be_the_main_model(store, path):
    store.pull(path)
    Path("trio.toml").write_text('model = "duo"\ndraft = "ngram"')
    assert store.pull("trio.toml").parameters == {"cascade": CASCADE, "draft": "ngram"}


def test_options_for_one_model_are_refused(store, path):
    with pytest.raises(SettingsError, match="--quant and --template are for one model"):
        store.pull(path, quant="Q8_0")


def test_a_team_outlives_its_main_model(store, registry, path, stored_files):
    registry.publish("library/far:latest", model=gguf_bytes())
    path.write_text('model = "far"\ndraft = "small.gguf"')
    entry = store.pull(path)
    store.remove("far")
    assert (store.find("duo"), stored_files()) == (entry, ["model.gguf"])
    store.remove(path)
    assert (names(store), stored_files(), path.exists()) == (["small"], [], True)


def test_rm_says_which_teams_need_a_model(tenuto, store):
    tenuto("pull", "duo.toml")
    assert tenuto("rm", "big.gguf").err == ""
    assert "The team duo needs small" in tenuto("rm", "small").err
    assert names(store) == ["duo"]


def test_list_and_show_describe_a_team(tenuto):
    assert "with small): tenuto run duo" in tenuto("pull", "duo.toml").out
    heading, big, duo, _ = tenuto("list").out.splitlines()
    assert [line.split("  ")[-1].strip() for line in (heading, big, duo)] == [
        "TEAM", "user", "with small",
    ]  # fmt: skip
    assert "small (threshold 0.5, plausibility 0)" in tenuto("show", "duo").out
    shown = json.loads(tenuto("show", "duo", "--json").out)
    assert shown["team"] == {"partners": ["small"], "cascade": CASCADE}


@pytest.mark.parametrize("ref", ["duo", "duo.toml"])
def test_cp_and_modelfiles_keep_a_team(tenuto, store, path, ref):
    store.pull("small.gguf", name=EMBEDDER)
    store.pull("small.gguf", name="7")
    example = "examples = '''é \"\"\"\n'''"
    path.write_text(f'{TEXT}draft = "7"\n[[specialist]]\nmodel = "7"\n{example}', encoding="utf-8")
    team = store.pull(path)
    Path("Modelfile").write_text(tenuto("show", ref, "--modelfile").out, encoding="utf-8")
    tenuto("create", "shown")
    tenuto("cp", ref, "copied")
    store.create("derived", ref, Definition(system="Be brief."))
    for name in ("shown", "copied", "derived"):
        assert store.find(name).parameters == team.parameters


def test_parameters_make_a_team_and_end_one(store, path):
    given = {"draft": "small.gguf", "cascade": Cascade(("duo.toml",))}
    made = store.create("made", "big.gguf", Definition(parameters=given))
    assert made.parameters == {"draft": "small", "cascade": as_json(Cascade(("big",)))}
    alone = {"draft": "off", "cascade": False}
    assert store.create("alone", "made", Definition(parameters=alone)).parameters == alone


def test_a_server_takes_partners_by_name_only(store, path, registry):
    store.pull(path)
    server = Store(names_only=True)
    for parameters in (
        {"draft": "small.gguf"},
        {"cascade": {"small": ["small", str(path)]}},
        {"specialists": [{"model": f"{registry.url}/x.gguf", "topic": "math"}]},
    ):
        with pytest.raises(SettingsError, match="not a model's name"):
            server.create("x", "big", Definition(parameters=parameters))
    with pytest.raises(ModelNotFoundError):
        server.create("x", "big", Definition(parameters={"draft": "absent"}))
    assert store.find("x") is None


def test_a_manifest_cannot_name_a_partner(store, registry):
    params = b'{"draft": "./small.gguf", "top_k": 3}'
    registry.publish("library/far:latest", model=gguf_bytes(), params=params)
    assert store.pull("far").parameters == {"top_k": 3}


def test_smaller_than_gives_each_sound_file_once(store, path, home):
    studio = home.parent / ".lmstudio/models/org/repo"
    studio.mkdir(parents=True)
    data = gguf_bytes()
    (studio / "m-Q8_0.gguf").write_bytes(data + bytes(10))
    (studio / "m-Q4_0.gguf").write_bytes(data[:20])
    Path("big.gguf").write_bytes(data + bytes(20))
    Path("small.gguf").write_bytes(data)
    store.pull(path)
    store.create("derived", "small", Definition(system="Be brief."))
    (home / "models/damaged.json").write_text("{")

    def within(extra):
        return [entry.name for entry in store.smaller_than(len(data) + extra)]

    assert within(20) == ["small", "org/repo:Q8_0", "big"]
    assert (within(19), within(-1)) == (["small", "org/repo:Q8_0"], [])
    store.remove("big")
    assert within(20) == within(19)  # only a team has that file now
