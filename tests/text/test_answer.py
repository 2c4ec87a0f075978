import pytest

from support.answers import TOOLS, events, summed
from tenuto.core.sequence import Thinking
from tenuto.text.dialects import DIALECTS, Call

MAY, BEGUN = (Thinking("<think>", "</think>", begun) for begun in (False, True))
F, G = Call("f", {"a": "7", "n": 7, "é": [True, {"b": "</tool_call>}"}]}), Call("g", {})
HERMES = '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'


def parsed(text, **shape):
    """Checks every split in two, and single bytes, on the way."""
    data = text.encode()
    whole = summed([data], **shape)
    for at in range(len(data)):
        assert summed([data[:at], data[at:]], **shape) == whole
    assert summed([bytes([byte]) for byte in data], **shape) == whole
    return whole


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_reads_what_it_writes(dialect):
    assert parsed(f" {DIALECTS[dialect].write([F, G])}\n", dialect=dialect) == ("", "", [F, G])


@pytest.mark.parametrize("dialect", ["hermes", "qwen-coder"])
def test_a_last_call_that_lacks_only_its_closing_tag_is_a_call(dialect):
    unclosed = DIALECTS[dialect].write([G, F]).removesuffix("\n</tool_call>")
    assert parsed(unclosed, dialect=dialect) == ("", "", [G, F])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_that_is_cut_short_or_of_no_offered_tool_is_content(dialect):
    whole = DIALECTS[dialect].write([F])
    unclosed = whole.removesuffix(DIALECTS[dialect].closer).rstrip()
    cut = [whole[:end] for end in range(len(unclosed))]
    for text in (*cut, DIALECTS[dialect].write([Call("h", {})])):
        assert summed([text.encode()], dialect=dialect) == ("", text, [])


@pytest.mark.parametrize(
    ("dialect", "text", "content"),
    [
        ("hermes", f"Let me look.\n\n{HERMES}\n", "Let me look."),
        ("hermes", f"<tool_call>{{]</tool_call> {HERMES}", "<tool_call>{]</tool_call>"),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', ""),
        ("granite", '<|tool_call|>[{"arguments": {}, "name": "g"}]', ""),
        ("granite", '<tool_call> [{"name": "g"}]', ""),
        ("llama3", '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}', ""),
        ("mistral", "[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}", ""),
    ],
)
def test_calls_as_models_write_them(dialect, text, content):
    assert parsed(text, dialect=dialect) == ("", content, [G])


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "g", "arguments": []}</tool_call>'),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"n": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"n": 1e999}}</tool_call>'),
        ("hermes", " a < b \n"),
        ("granite", "<|tool_call|>[]"),
        ("llama3", '{"name": "g"}'),
        ("llama3", '{"name": "g", "age": 3}'),
        ("llama3", 'Write {"name": "g", "parameters": {}}'),
    ],
)
def test_what_is_no_call_is_content_to_the_letter(dialect, text):
    assert parsed(text, dialect=dialect) == ("", text, [])


def test_granite_may_leave_out_a_name_that_the_arguments_tell():
    text, granite = '<tool_call>[{"arguments": {"n": 1}}]', DIALECTS["granite"]
    assert parsed(text, dialect="granite") == ("", "", [Call("f", {"n": 1})])
    for tools in (TOOLS | {"h": TOOLS["f"]}, {"f": TOOLS["f"] | {"required": ["a"]}}, {"g": {}}):
        with pytest.raises(ValueError, match="no call"):
            granite.read(text, tools)


def test_endless_nesting_is_content():
    text = "<tool_call>" + "[" * 100_000
    assert summed([text.encode()], dialect="hermes") == ("", text, [])


def test_a_call_comes_with_its_last_byte_and_prose_does_not_wait():
    found = events([b"So", b" <tool", HERMES[5:-1].encode(), b">", b"!"], dialect="hermes")
    assert [event.text for event in found] == ["So", "", "", "", "!", ""]
    assert [len(event.tool_calls) for event in found] == [0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_without_parallel_calls_the_first_ends_the_answer(dialect):
    text = DIALECTS[dialect].write([G, F]) + " more"
    assert parsed(text, dialect=dialect, parallel=False) == ("", "", [G])


def test_ids_differ_between_calls_and_between_turns():
    def ids(prompt):
        return [c.id for c in events([HERMES.encode() * 2], prompt, dialect="hermes")[0].tool_calls]

    assert ids((1,)) == ids((1,))
    assert len({*ids((1,)), *ids((1, 2))}) == 4
    assert all(len(id_) == 13 and id_.startswith("call_") for id_ in ids((1,)))


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (MAY, "\n<think>\nHm, <so>.\n</think>\n\nYes. \n", ("Hm, <so>.", "Yes. \n", [])),
        (BEGUN, "Hm.</think>Say </think>", ("Hm.", "Say </think>", [])),
        (MAY, " Say <think>a</think>", ("", " Say <think>a</think>", [])),
        (MAY, "<thin", ("", "<thin", [])),
        (BEGUN, "Hm </thi", ("Hm </thi", "", [])),
        (BEGUN, f"{HERMES}</think>\n{HERMES}", (HERMES, "", [G])),
        (None, "<think>a</think>", ("", "<think>a</think>", [])),
    ],
)
def test_thinking_is_separate(thinking, text, expected):
    assert parsed(text, thinking=thinking, dialect="hermes") == expected
