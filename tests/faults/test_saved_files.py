"""Whatever a saved generation's file holds, it is restored or refused."""

import json
import struct
import zlib
from copy import deepcopy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tenuto
from support.replies import paused_midway
from tenuto.engine.saving import file
from tenuto.text.dialects import DIALECTS
from tenuto.text.lark import Lark, check_grammar

DATA = Path(__file__).parents[1] / "data"
REQUEST = {"max_tokens": 6, "seed": 5, "top_logprobs": 1, "stop": "zz", "logit_bias": {9: -9}}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 4}
HEAD = struct.Struct("<8sIQI")

NUMBERS = [0, -1, 1, 261, 262, 511, 512, 2**31, 2**64, 10**400, 0.5, float("nan"), float("inf")]
TEXTS = ["", "a", "\0", "\ud800", "hermes", "auto", "stock", "start: start", "9" * 5000]
ODD = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS, *TEXTS]),
    lambda odd: (
        st.lists(odd, max_size=3) | st.dictionaries(st.sampled_from(TEXTS), odd, max_size=2)
    ),
    max_leaves=4,
)


class Specimens:
    """Saved generations of a model that finds no partner but its own."""

    def __init__(self, team, folder):
        def find(reference):
            if reference not in (named := team._host.partners.named):
                raise tenuto.ModelNotFoundError("There is no such model.")
            return named[reference]

        self.model = tenuto.LoadedModel(team._host, team._template, False, find, context=96)
        self.path, self.files, self.answers = folder / "saved", [], []
        for changes in ({"cascade": False}, {"format": SCHEMA}):
            reply = paused_midway(self.model, tokens=2, **REQUEST | changes)
            reply.save(self.path)
            self.files.append(self.path.read_bytes())
            reply.resume()
            self.answers.append(reply.result().logprobs)

    def restored(self, data):
        """None if it is refused for a reason that is no bug."""
        self.path.write_bytes(data)
        try:
            reply = self.model.restore(self.path)
            next(reply.events(timeout=60))
            reply.save(self.path.with_name("again"))
            file.read_saved(self.path.with_name("again"))
            return reply.result(timeout=60)
        except tenuto.TenutoError as error:
            assert "bug" not in str(error) and "again is damaged" not in str(error)
            return None


@pytest.fixture(scope="module")
def specimens(tiny, tmp_path_factory):
    with tenuto.load(tenuto.Team([tiny(), tiny(kind="Q8_0")], threshold=0.005), threads=1) as team:
        yield Specimens(team, tmp_path_factory.mktemp("specimens"))


def unpacked(data):
    end = HEAD.size + HEAD.unpack_from(data)[2]
    return json.loads(data[HEAD.size : end]), data[end:]


def packed(record, state=b""):
    encoded = record if isinstance(record, bytes) else json.dumps(record).encode()
    return HEAD.pack(b"TENUTOGN", 2, len(encoded), zlib.crc32(encoded)) + encoded + state


def places(value):
    """Each as its container and key. Of token ids, only the last."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys[-1:] if len(keys) > 8 and isinstance(value, list) else keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=60)
@given(st.data())
def test_changed_bytes_give_the_right_answer_or_none(specimens, data):
    which = data.draw(st.integers(0, 1))
    content = bytearray(specimens.files[which])
    start = data.draw(st.integers(0, HEAD.size) | st.integers(0, len(content)))
    length = data.draw(st.sampled_from([0, 1, 4, len(content)]))
    content[start : start + length] = data.draw(st.binary(max_size=4))
    answer = specimens.restored(content)
    assert answer is None or answer.logprobs == specimens.answers[which]


@settings(max_examples=200)
@given(st.data())
def test_odd_values_under_a_right_checksum(specimens, data):
    which = data.draw(st.integers(0, 1))
    record, state = unpacked(specimens.files[which])
    sequence, found = deepcopy(record["sequence"]), list(places(record))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    if data.draw(st.integers(0, 5)):
        container[key] = data.draw(ODD)
    else:
        del container[key]
    answer = specimens.restored(packed(record, state))
    if answer and record["sequence"] == sequence:
        assert answer.logprobs == specimens.answers[which]


@pytest.mark.parametrize("cut", [slice(-1), slice(1, None), slice(0)])
def test_a_state_of_another_length_than_its_tokens_is_not_used(specimens, cut):
    record, state = unpacked(specimens.files[0])
    record["state"]["tokens"] = record["state"]["tokens"][cut]
    assert specimens.restored(packed(record, state)).logprobs == specimens.answers[0]


def test_a_record_that_is_nested_without_end(specimens):
    assert specimens.restored(packed(b"[" * 10**6)) is None


def test_a_grammar_that_would_overflow_the_stack_is_refused(specimens):
    record, links = unpacked(specimens.files[1])[0], range(9000)
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in links}
    for grammar in (
        "start: r0" + "".join(f'\nr{n}: "a" r{n + 1}' for n in links) + '\nr9000: "a"',
        'start: r9000\nr0: "a"' + "".join(f'\nr{n + 1}: "a" r{n}' for n in links),
        "start: %json " + json.dumps({"$ref": "#/$defs/0", "$defs": chain | {"9000": {}}}),
    ):
        record["sequence"]["shape"]["grammar"] = grammar
        assert specimens.restored(packed(record)) is None


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_our_own_grammars_pass_for_ours(dialect):
    lark = Lark({"</think>": 4})
    fields = {'a/"%': {"type": "string"}, "b": {"type": "string", "enum": ["x\n\\"]}, "c": SCHEMA}
    calls = dialect.rule(lark, {"rule9": {"properties": fields}, "g": {"properties": {}}}, True)
    thoughts = f"{lark.up_to('</think>')} " + lark.up_to("\n</a>")
    check_grammar(lark.source(f"{thoughts} {lark.either([calls, lark.json(SCHEMA)])}"))


def test_paths_with_a_tilde_spaces_and_accents(specimens, home):
    (home.parent / "mes récits").mkdir()
    paused_midway(specimens.model, cascade=False, **REQUEST).save("~/mes récits/été 1.tenuto")
    assert (home.parent / "mes récits/été 1.tenuto").exists()
    restored = tenuto.restore("~/mes récits/été 1.tenuto", threads=1).result()
    assert (restored.logprobs, restored.timings.prompt_n) == (specimens.answers[0], 0)


def test_format_2_still_opens():
    saved = file.read_saved(DATA / "format-2.tenuto")
    sequence, chosen = saved.sequence, saved.sequence.settings
    assert (saved.text, sequence.tokens, sequence.lead) == ('"é', [1, 9, 39, 200], "large")
    assert [(s.model, s.specialist) for s in sequence.segments] == [("small", None), ("maths", 0)]
    assert (chosen.draft, chosen.cascade) == ("ngram", tenuto.Cascade("small", 0.5, 0.1))
    assert chosen.specialists == (tenuto.Specialist("maths", "math"),)
    assert (sequence.prompts, sequence.messages[0].content) == ({"maths": (2, 3)}, "Hi")
    assert sequence.shape.thinking == ("<think>", "</think>", False)
    assert (sequence.shape.spellings, sequence.shape.dialect) == ({4: "<think>"}, "hermes")
    assert sequence.segments[0].logprobs[0].top[0].logprob == -0.25
    assert saved.origin.partners == {"small": "1" * 64, "maths": "2" * 64}
    assert saved.read_state().data == b"cells"


def test_saving_replaces_a_saved_generation_and_no_other_file(tiny, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Buy milk.")
    with tenuto.load(tiny(), progress=False) as model:
        for user in ("first", "second"):
            (reply := model.chat("Hi", max_tokens=1, user=user)).save(tmp_path / "saved")
        with pytest.raises(tenuto.StorageError, match="exists and is not a saved generation"):
            reply.save(notes)
    assert notes.read_text() == "Buy milk."
    saved = file.read_saved(tmp_path / "saved").sequence
    assert saved.settings.user == "second" and saved.system_tokens and saved.message_ends
