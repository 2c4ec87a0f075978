"""Answers that follow a grammar, from scripted models that would rather not."""

import json
import subprocess
import sys
import threading
import zlib
from dataclasses import replace
from functools import reduce

import numpy as np
import pydantic
import pytest

import tenuto
from support.dialects import markers_of
from support.scripted import END_TOKEN, ByteVocabulary, Rig, ScriptedModel, events, result, writer
from support.serving import eventually
from tenuto.core.errors import SettingsError
from tenuto.core.events import Text
from tenuto.core.sequence import Sequence, Thinking
from tenuto.core.settings import Settings
from tenuto.decoding.grammar import Grammars
from tenuto.decoding.plain import PlainDecoder
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.engine.saving.origin import Origin
from tenuto.text.dialects import DIALECTS, Call
from tenuto.text.prompt import Prompt
from tenuto.text.shape import shape_of
from tenuto.text.tools import parse_offer


class Sky(pydantic.BaseModel):
    clear: bool


class Weather(pydantic.BaseModel):
    days: int = pydantic.Field(ge=1, le=7)
    sky: Sky


TOOLS = [
    {"function": {"name": "weather", "parameters": Weather}},
    {"function": {"name": "clock"}},
]
MAY, BEGUN = (Thinking("<think>", "</think>", begun) for begun in (False, True))
PLAIN = ByteVocabulary()
MARKED = ByteVocabulary(*sorted({m for d in DIALECTS.values() for m in markers_of(d)}), *MAY[:2])


def sequence_of(vocabulary=PLAIN, offer=None, dialect="hermes", seed=0, prompt=None, **settings):
    settings = Settings(**settings)
    prompt = Prompt((1,), (), dialect=DIALECTS[dialect], **prompt or {})
    shape, _ = shape_of(prompt, vocabulary.markers, settings.format, offer)
    return Sequence((1,), settings, seed, settings.max_tokens or 500, shape=shape)


def run(sequence, vocabulary=PLAIN, wish="", likes=""):
    """The model writes `wish` while it may. Else it is random, but prefers what it `likes`."""
    for marker, token in vocabulary.markers.items():
        wish = wish.replace(marker, chr(token))
    wished = [*map(ord, wish), END_TOKEN]

    def script(seen):
        logits = np.random.default_rng(zlib.crc32(repr(seen).encode())).normal(size=vocabulary.size)
        logits[list(likes.encode())] += 50
        if seen[1:] == wished[: len(seen) - 1]:
            logits[wished[len(seen) - 1]] = 100
        return logits

    rig = Rig(ScriptedModel(script=script))
    job = rig.restore(sequence, decoder=PlainDecoder(writer(rig.model, vocabulary)))
    rig.finish()
    return job


@pytest.mark.parametrize("likes", [" ", "\n", "\n\t ", ""])
def test_a_model_that_loves_white_space_still_ends_at_the_closing_brace(likes):
    answer = result(run(sequence_of(format=Weather, ignore_eos=True), likes=likes))
    assert Weather.model_validate_json(answer.text, extra="forbid")
    assert (answer.finish_reason, answer.text[0], answer.text[-1]) == ("stop", "{", "}")


def test_json_mode_stops_even_with_its_last_allowed_token():
    answer = result(run(sequence_of(format="json", max_tokens=8), wish='{"a": 1}\n\nMore'))
    assert (answer.text, answer.finish_reason) == ('{"a": 1}', "stop")


def test_logprobs_are_the_models_own():
    first = result(run(sequence_of(format="json", top_logprobs=1), wish="No")).logprobs[0]
    assert (first.text, first.top[0].text) == ("{", "N") and first.logprob < -90


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {}}, "additionalProperties": True},
        {"properties": {"a": {}}, "required": ["b"]},
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
    ],
)
def test_a_schema_can_ask_for_properties_that_it_does_not_list(schema):
    wish = '{"a": 1, "b": 2}'
    assert result(run(sequence_of(format=schema), wish=wish)).text == wish


@pytest.mark.parametrize("vocabulary", [PLAIN, MARKED])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_required_call_is_made_and_fits_its_schema(dialect, vocabulary):
    named = parse_offer(TOOLS, {"type": "function", "function": {"name": "weather"}})
    answer = result(run(sequence_of(vocabulary, named, dialect), vocabulary, wish="No."))
    (call,) = answer.tool_calls
    assert (answer.text, answer.finish_reason, call.name) == ("", "stop", "weather")
    assert Weather.model_validate(call.arguments, strict=True)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_with_control_tokens_pass_as_the_model_wrote_them(dialect, choice):
    calls = [Call("clock", {}), Call("note", {"text": "a\n<b>", "kind": "y"})]
    calls = calls[dialect == "harmony" :]  # whose first call ends the answer
    fields = {"text": {"type": "string"}, "kind": {"type": "string", "enum": ["x", "y"]}}
    note = {"function": {"name": "note", "parameters": {"properties": fields}}}
    sequence = sequence_of(MARKED, parse_offer([*TOOLS, note], choice), dialect)
    answer = result(run(sequence, MARKED, DIALECTS[dialect].write(calls)))
    assert (answer.text, [(c.name, c.arguments) for c in answer.tool_calls]) == ("", calls)


OPENINGS = {
    "hermes": "Let me see. <tool_call>\n{",
    "granite": "<|tool_call|>[",
    "llama3": '{"name": "weather", "parameters"',
    "mistral": "[TOOL_CALLS]w",
    "mistral-list": "[TOOL_CALLS] [",
    "qwen-coder": "<tool_call>\n<function",
    "harmony": "<|channel|>commentary to=functions.",
    "lfm": "<|tool_call_start|>[",
}


@pytest.mark.parametrize("vocabulary", [PLAIN, MARKED])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_that_the_model_has_begun_by_itself_is_well_formed(dialect, vocabulary):
    sequence = sequence_of(vocabulary, parse_offer(TOOLS[:1], parallel=False), dialect)
    answer = result(run(sequence, vocabulary, OPENINGS[dialect] + "oops"))
    (call,) = answer.tool_calls
    assert answer.text == "Let me see." * (dialect == "hermes")
    assert Weather.model_validate(call.arguments, strict=True)


@pytest.mark.parametrize(
    ("dialect", "wish"),
    [
        ("hermes", "Calls start with <tool_call> and end."),
        ("hermes", "<think>I could say <tool_call>{ now</think>No."),
        ("llama3", '{"name": "Bob", "parameters": 3}'),
        ("llama3", "x" + " " * 600 + '{"name": "clock", "parameters": 3}'),
    ],
)
def test_what_is_no_call_stays_free(dialect, wish):
    sequence = sequence_of(PLAIN, parse_offer(TOOLS), dialect, prompt={"thinking": MAY})
    mask = Grammars(PLAIN).mask(sequence)
    assert all(mask.allowed(list(wish[:end].encode())) is None for end in range(len(wish)))


def test_a_mask_for_calls_forgets_rejected_drafts():
    sequence = sequence_of(offer=parse_offer(TOOLS))
    call = DIALECTS["hermes"].write([Call("clock", {})]).encode()
    used, grammars = Grammars(PLAIN).mask(sequence), Grammars(PLAIN)
    answers = [(b"Hm " + call + call)[:end] for end in range(2 * len(call) + 4)]
    for index in np.random.default_rng(0).permutation(len(answers)):
        answer, fresh = list(answers[index]), grammars.mask(sequence.copy())
        assert np.array_equal(used.allowed(answer), fresh.allowed(answer))
    assert used.allowed(list(call)) is None and used.allowed(list(call[:-1])).sum() == 1


def test_one_faulty_tool_is_named_and_stops_no_call():
    sloppy = {"type": "object", "properties": {"a": {"type": "int"}, "b": {"$ref": "#/nowhere"}}}
    offer = parse_offer([*TOOLS, {"name": "odd", "parameters": sloppy}], "required")
    shape, notices = shape_of(Prompt((1,), (), dialect=DIALECTS["hermes"]), {}, None, offer)
    (notice,) = notices
    assert "odd" in notice and notice.endswith("/properties/a/type, /properties/b/$ref")
    wish = DIALECTS["hermes"].write([Call("odd", {"a": 1})])
    (call,) = result(run(Sequence((1,), Settings(), 0, 99, shape=shape), wish=wish)).tool_calls
    assert (call.name, call.arguments) == ("odd", {"a": 1})


@pytest.mark.parametrize(
    ("schema", "start", "whole"),
    [
        ({"type": "number"}, "1", "1" + "0" * 20),
        ({"type": "integer"}, "-1", "-1" + "0" * 20),
        ({"type": "number"}, "1.", "1." + "0" * 21),
        ({"type": "number"}, "1e1", "1e100"),
        ({"type": "number", "exclusiveMinimum": 0}, "0.", "0." + "0" * 21 + "1"),
        ({"type": "string"}, '"$1', '"$1' + "0" * 127 + '"'),
        ({"type": "string", "pattern": r"^\d+\}$"}, '"1', '"1' + "0" * 127 + '}"'),
        ({"type": "string", "pattern": "^[0-9a-f]{40}$"}, '"', '"' + "0" * 40 + '"'),
    ],
)
def test_a_model_that_loves_zeros_still_closes_its_json(schema, start, whole):
    def script(seen):
        wish = b'{"n":' + start.encode()
        logits = np.zeros(PLAIN.size)
        logits[list(b'0"}1')] = 80, 60, 40, 20
        logits[list(wish[len(seen) - 1 : len(seen)])] = 100
        return logits

    format = {"properties": {"n": schema}, "required": ["n"]}
    rig = Rig(ScriptedModel(script=script))
    job = rig.restore(sequence_of(format=format))
    rig.finish()
    assert (result(job).text, result(job).finish_reason) == (f'{{"n":{whole}}}', "stop")


SKY = Sky.model_json_schema()


@pytest.mark.parametrize(
    "format",
    [
        {"name": "sky", "strict": True, "schema": SKY},
        {"type": "json_schema", "json_schema": {"name": "sky", "schema": SKY}},
        {"type": "json_schema", "json_schema": SKY},
        {"response_format": {"type": "json_schema", "name": "sky", "schema": SKY}},
        {"type": "function", "function": {"name": "sky", "parameters": SKY}},
        {"name": "sky", "schema": SKY, "additionalProperties": False},
        {"format": {"type": "json_schema", "name": "sky", "schema": SKY}},
        {"name": "sky", "description": "The sky", "input_schema": SKY},
        {"Type": "Object", "Properties": {"clear": {"TYPE": "BOOLEAN"}}, "Required": ["clear"]},
        {"properties": SKY["properties"], "required": ["clear"]},
    ],
)
def test_a_schema_holds_in_the_forms_that_people_have_it_in(format):
    assert Sky.model_validate_json(result(run(sequence_of(format=format), wish='"No"')).text)


def test_with_tools_and_a_format_the_model_may_do_either():
    def answer(wish):
        return result(run(sequence_of(offer=parse_offer(TOOLS), format=Sky), wish=wish))

    assert answer(DIALECTS["hermes"].write([Call("clock", {})])).tool_calls[0].name == "clock"
    assert answer('{"clear": true}').text == '{"clear": true}'


@pytest.mark.parametrize("vocabulary", [PLAIN, MARKED])
@pytest.mark.parametrize(
    ("thinking", "wish", "thought"),
    [
        (MAY, "<think>\nA < b {\n</think>\n\nYes", "A < b {"),
        (BEGUN, "Hm.</think>Yes", "Hm."),
        (MAY, "{Yes", ""),
    ],
)
def test_the_grammar_starts_after_the_thinking(vocabulary, thinking, wish, thought):
    sequence = sequence_of(vocabulary, prompt={"thinking": thinking}, format=Sky)
    answer = result(run(sequence, vocabulary, wish))
    assert answer.thinking == thought and json.loads(answer.text).keys() == {"clear"}


def test_a_continued_message_is_the_start_of_the_json():
    rest = result(run(sequence_of(prompt={"prefill": '{"cle'}, format=Sky))).text
    assert json.loads('{"cle' + rest).keys() == {"clear"}
    with pytest.raises(SettingsError, match="not the start"):
        Grammars(PLAIN).mask(sequence_of(prompt={"prefill": "Sure"}, format=Sky))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_saved_at_any_token_it_goes_on_with_the_same_events(tmp_path, choice):
    offer = parse_offer(TOOLS, choice)
    start = sequence_of(MARKED, offer, prompt={"thinking": MAY}, max_tokens=130)
    wish = "<think>Hm</think>\n" + DIALECTS["hermes"].write([Call("clock", {})]) + "\n<tool_call>{"

    def texts(job):
        return [event for event in events(job) if isinstance(event, Text)]

    whole = run(start.copy(), MARKED, wish)
    assert result(whole).thinking == "Hm" and len(result(whole).tool_calls) > 1
    origin = Origin("scripted", "", "", 512, "auto", "f16", "")
    for segment in whole.sequence.segments:
        start.append(segment)
        write_saved(tmp_path / "saved", origin, start, None)
        assert texts(run(read_saved(tmp_path / "saved").sequence, MARKED, wish)) == texts(whole)


def test_a_mask_forgets_rejected_drafts():
    sequence = sequence_of(prompt={"thinking": BEGUN}, format="json")
    used, fresh = (Grammars(PLAIN).mask(sequence) for _ in range(2))
    assert used.is_complete(list(b'a</think>{"a": 1}'))
    for answer in (b"a</think>{", b"b"):
        assert (used.allowed(list(answer)) == fresh.allowed(list(answer))).all()
    assert used.allowed(list(b"b"))[ord("x")]


@pytest.fixture(scope="module")
def model(tiny):
    with tenuto.load(tiny(), progress=False) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ("yaml", '"json" or a JSON schema'),
        (5, "a JSON schema"),
        ({"type": "text"}, "Invalid type: text. Correct"),
        ({"name": "string", "age": "integer"}, "not a JSON schema: it has 'name'"),
        ({"title": "string", "description": "string"}, "not a JSON schema"),
        ({"title": {"type": "string"}}, "not a JSON schema: it has 'title'"),
        ({"type": "json_schema", "json_schema": {"name": "a", "shema": {}}}, "not a JSON schema"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "no value satisfies"),
        ({"const": float("nan")}, "cannot be used"),
        ({"anyOf": [{}] * 1000}, "over 1000 objects"),
        ({"anyOf": [{"$ref": f"#/$defs/{n}"} for n in range(101)]}, "over 100 different"),
        ({"description": "x" * 100_000}, "longer than 100000"),
        (reduce(lambda inner, _: {"items": inner}, range(32), {}), "over 32 levels"),
    ],
)
def test_a_bad_schema_is_refused_at_once(model, schema, problem):
    with pytest.raises(SettingsError, match=problem):
        model.chat("Hi", format=schema)
    with pytest.raises(SettingsError, match=problem):
        model.complete("Hi", format=schema)


def test_random_weights_write_valid_json_and_calls(model, tmp_path):
    assert Weather.model_validate_json(model.complete("Hi", format=Weather, seed=1).result().text)
    reply = model.chat("Hi", tools=TOOLS[1:], tool_choice=TOOLS[1], seed=1)
    (call,) = reply.result().tool_calls
    assert (call.name, call.arguments) == ("clock", {})
    reply.save(tmp_path / "saved")
    assert model.restore(tmp_path / "saved").result().tool_calls == (call,)


def test_a_plain_answer_does_not_import_llguidance(tiny):
    script = (
        f"import sys, tenuto; tenuto.load({str(tiny())!r}).chat('Hi', max_tokens=1).result();"
        "sys.exit('llguidance' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("stop", [["a"] * 257, "a" * 1025])
def test_stop_strings_are_bounded(stop):
    with pytest.raises(SettingsError, match="up to 256 strings of up to 1024"):
        Settings(stop=stop)


def test_indexing_a_vocabulary_lets_other_threads_run():
    """With a switch interval of an hour, another thread runs only where the GIL is let go."""
    pieces, turns = [b"%d" % number for number in range(50_000)], []
    vocabulary = ByteVocabulary()
    vocabulary.size, vocabulary.piece = len(pieces), pieces.__getitem__
    vocabulary.encode_continuation = lambda text: []
    Grammars(PLAIN).mask(sequence := sequence_of(format="json"))  # imports are done
    sequence.shape, done = replace(sequence.shape, grammar='start: "1"'), threading.Event()

    own = threading.get_ident()

    def other():
        while not done.wait(0.0005):
            turns.append(sys._current_frames()[own].f_code.co_qualname)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=other)
    sys.setswitchinterval(3600)
    try:
        thread.start()
        eventually(lambda: Grammars(vocabulary).mask(sequence) and "TokenIndex.__init__" in turns)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()
