"""Whatever a file holds, its parser gives a value that can be used, or one of our errors."""

import copy
import json
import struct
import tempfile
import tomllib
import tracemalloc
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.checkpoints import write_bert, write_checkpoint
from support.ggufs import gguf_bytes
from support.servers import ollama_model
from tenuto.core.errors import TenutoError
from tenuto.core.events import ignore
from tenuto.core.settings import Settings
from tenuto.formats.header import read_header
from tenuto.hardware.machine_file import describe_machine, read_machine
from tenuto.store import ModelEntry, teams
from tenuto.store.convert import convert
from tenuto.store.modelfile import parse_modelfile, write_modelfile
from tenuto.store.ollama import Manifest
from tenuto.store.records import Records
from tenuto.store.references import Name, name_from_file, parse_name, parse_reference
from tenuto.store.summary import describe
from tenuto.store.team_file import read_team, write_team

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"
GGUF = gguf_bytes(metadata={"tokenizer.ggml.tokens": ["a", "bc"], "llama.heads": [1, 2]})
LEAST = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
ODD = [
    *(None, True, 0, -1, 1, 2, 7, 2**31 - 1, 2**32, 10**40, 0.5, 1e-320, 1e30, 1e999, 1e999 * 0),
    *("", " ", "a", "1", "é", "\0", "~\0", "\ud800.toml", "../a", "off", "9" * 30 + " GB"),
    *([], [[]], [1], ["a"], [["a", 1]], {}, {"a": 1}, [{}], {"9" * 5000: 1}),
]


def words(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


@st.composite
def spliced(draw, valid, noise):
    """Text or bytes in which up to three runs are replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start, new = draw(st.integers(0, len(valid))), draw(noise)
        valid = valid[:start] + new + valid[start + draw(st.sampled_from([len(new), 0, 9])) :]
    return valid


@st.composite
def altered(draw, valid):
    """JSON's data in which one or two values, at any depth, are replaced or left out."""
    top = [copy.deepcopy(valid)]
    for _ in range(draw(st.integers(1, 2))):
        parent, key = draw(st.sampled_from(list(places(top))))
        if parent is top or draw(st.integers(0, 7)):
            parent[key] = copy.deepcopy(draw(st.sampled_from(ODD)))
        else:
            del parent[key]
    return top[0]


def places(parent):
    keys = list(parent) if isinstance(parent, dict) else range(len(parent))
    for key in keys if len(keys) < 30 else keys[:3]:  # a vocabulary's entries are all alike
        if isinstance(parent[key], dict | list):
            yield from places(parent[key])
        yield parent, key


def as_toml(value, between="\n"):
    if isinstance(value, dict):
        lines = between.join(f'"{key}" = {as_toml(item, ", ")}' for key, item in value.items())
        return lines if between == "\n" else f"{{{lines}}}"
    if isinstance(value, list):
        return f"[{', '.join(as_toml(item, ', ') for item in value)}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def toml_files(name):
    text = (FORMAT_1 / name).read_text(encoding="utf-8")
    noise = words(*"[]{}=.,#\"'\\\n\r 0-e\0é", "\\u0000", "[[", "]]", "nan", "1979-05-27")
    return altered(tomllib.loads(text)).map(as_toml) | spliced(text, noise)


def parsed(read, *arguments):
    try:
        return read(*arguments)
    except TenutoError as error:
        assert read is not read_header or str(error).isprintable()
        return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


EXTREMES = [struct.pack("<Q", n) for n in (0, 1, 8, 9, 1025, 2**24, 2**31, 2**63, 2**64 - 1)]


@given(spliced(GGUF[:384], st.binary(max_size=8) | st.sampled_from(EXTREMES)))
def test_a_header_describes_no_more_than_its_file(folder, start):
    (path := folder / "m.gguf").write_bytes(start + GGUF[384:])
    tracemalloc.start()
    header = parsed(read_header, path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**24
    if header:
        assert header.size_bytes <= path.stat().st_size
        json.dumps(describe(ModelEntry("m", path, "m"), header), allow_nan=False)


@given(toml_files("team.toml"))
@example("model = 0x" + "f" * 5000)
@example("model" + ".a" * 1200 + " = 1")
@example('model = "~\\u0000"')
def test_a_team_that_is_read_can_be_written(folder, text):
    (path := folder / "team.toml").write_bytes(text.encode())
    if team := parsed(read_team, path):
        write_team(path, team)
        assert read_team(path) == team


@given(toml_files("machine.toml"))
@example('cores = 1\nmemory = "9999 TB"\nbandwidth = "1 GB/s"')
def test_a_machine_that_is_read_can_be_described(folder, text):
    (path := folder / "machine.toml").write_bytes(text.encode())
    if machine := parsed(read_machine, path):
        path.write_bytes((description := describe_machine(machine)).encode())
        assert describe_machine(read_machine(path)) == description


def created(text):
    definition = parse_modelfile(text).definition.checked(ignore)
    return definition.applied(ModelEntry("m", Path("m.gguf"), "m"), "m")


PARAMETERS = ["num_ctx", "num_predict", *(setting.name for setting in fields(Settings))]
LINES = st.builds(
    "{} {}".format,
    st.sampled_from(["SYSTEM", "TEMPLATE", "LICENSE", "MESSAGE user", "message", "#", "FROM"])
    | st.sampled_from(PARAMETERS).map("PARAMETER {}".format),
    st.sampled_from(ODD).map(json.dumps)
    | words('"', '"""', "\n", " ", "\xa0", "#", "{{", ".A", "}}", "1", "e9", "-", "json"),
)


@given(st.lists(LINES, max_size=3))
@example(["TEMPLATE " + "{" * 500_000])
def test_a_modelfile_that_is_read_can_be_written(lines):
    if entry := parsed(created, "\n".join(["FROM m", *lines])):
        again = parse_modelfile(write_modelfile(entry, "m")).definition.checked(ignore)
        assert again.applied(entry, "m") == entry


@settings(max_examples=2 * settings().max_examples)
@given(
    st.builds(
        str.__add__,
        st.sampled_from(["", "ollama.com/", "hf.co/", "a.b/c/", "http://", "https://hf.co/a/b"]),
        words(*"a/:@.~ ?\\\0\ud800é", ".gguf", ".TOML", "Latest", "Library/", "smollm2:135m"),
    )
)
@example("a.gguf:latest")
@example("ollama.com/a:b.gguf")
@example("ollama.com/a.b/c/d:e.gguf")
def test_a_reference_can_be_written_again(text):
    if reference := parsed(parse_reference, text):
        assert not isinstance(reference, Name) or parse_name(str(reference)) == reference
        assert isinstance(reference, Path) or parse_reference(str(reference)) == reference
    assert str(parse_name(name := name_from_file(text))) == name


RECORD = json.loads((FORMAT_1 / "models/pirate.json").read_bytes())


@given(altered(RECORD))
@example(RECORD | {"parameters": {"stop": None}})
def test_a_record_that_is_read_can_be_shown_and_copied(folder, record):
    records = Records(folder)
    (folder / "models").mkdir(exist_ok=True)
    (folder / "models/pirate.json").write_text(json.dumps(record))
    if entry := parsed(records.read, "pirate"):
        teams.as_data(entry)
        write_modelfile(entry, "m")
        entry.path.resolve()
        records.former(entry.name)
        records.write(twin := replace(entry, name="twin"))
        assert repr(records.read("twin")) == repr(twin)


LAYERS = {
    "params": {"stop": ["a"], "num_ctx": 64, "top_p": 0.5, "logit_bias": {}},
    "messages": [{"role": "user", "content": "Hi"}],
}
MANIFEST = json.loads(ollama_model(model=b"", params=b"", messages=b"")[0])


@given(altered(MANIFEST) | st.just(MANIFEST), altered(LAYERS))
def test_a_manifest_gives_a_sound_record(folder, manifest, layers):
    def read(layer):
        return json.dumps(layers.get(layer.kind) if isinstance(layers, dict) else layers).encode()

    if details := parsed(
        lambda: Manifest.parse("m", json.dumps(manifest).encode(), read).details(read)
    ):
        Records(folder).write(entry := ModelEntry("m", folder / "m.gguf", "m", **details))
        assert Records(folder).read("m") == entry


def llama(folder):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "partial_rotary_factor": 1}
    checkpoint = write_checkpoint(folder, shards=2, rope_scaling=rope, head_dim=4, **LEAST)
    checkpoint.edit("generation_config.json", eos_token_id=[1], top_k=1, temperature=0.5)
    checkpoint.edit("added_tokens.json", extra=280)


@pytest.fixture(scope="module", params=[llama, write_bert])
def checkpoint(request, tmp_path_factory):
    """A folder, and what its JSON files hold."""
    request.param(folder := tmp_path_factory.mktemp("checkpoint"))
    return {path: json.loads(path.read_bytes()) for path in sorted(folder.rglob("*.json"))}, folder


@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_a_checkpoint_gives_a_whole_model_or_nothing(checkpoint, data):
    files, folder = checkpoint
    path = data.draw(st.sampled_from([folder / "config.json", folder / "tokenizer.json", *files]))
    path.write_text(json.dumps(data.draw(altered(files[path]))))
    with tempfile.TemporaryDirectory() as output:
        target = Path(output, "model.gguf")
        try:
            convert(folder, target, "F32", ignore)
        except TenutoError:
            assert list(target.parent.iterdir()) == []
        else:
            assert read_header(target).tensors
        finally:
            path.write_text(json.dumps(files[path]))
