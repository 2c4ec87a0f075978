"""A dialect that nobody has described is worked out from its template. These are all made up."""

import json
import random
from dataclasses import replace

import pytest

from support.answers import summed
from support.dialects import markers_of
from support.scripted import ByteVocabulary
from support.vocabularies import small_vocabulary, spelled
from tenuto.core.errors import TemplateError
from tenuto.core.messages import parse_messages
from tenuto.core.sequence import Sequence, Thinking
from tenuto.core.settings import Settings
from tenuto.decoding.grammar import Grammars
from tenuto.text.answer import split_calls
from tenuto.text.dialects import DIALECTS, Call, dialect_named, harmony
from tenuto.text.lark import check_grammar
from tenuto.text.markup import markup_of, thinking_variables
from tenuto.text.prompt import Prompt, chat_prompt
from tenuto.text.shape import shape_of
from tenuto.text.template import Template, built_in
from tenuto.text.tools import parse_offer

OFFER = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
PAIRS = "{% for k, v in f.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
END = "{% endfor %}"
SECTION = "{% if m.tool_calls %}"
CALLS = {
    "bare": EACH + "<do {{ f.name }}>{{ f.arguments | tojson }}</do>\n" + END,
    "list": SECTION + "<acts>[" + EACH
    + '{"n": "{{ loop.index0 }}", "use": "{{ f.name }}", "with": '
    "{{ f.arguments | tojson }}}{{ ', ' if not loop.last }}" + END + "]</acts>{% endif %}",
    "tags": EACH + "<go>{{ f.name }}" + PAIRS
    + "<k>{{ k }}</k><v>" + VALUE + "</v>" + END + "</go>" + END,
    "typed": SECTION + "<all>" + EACH + '<run name="{{ f.name }}">' + PAIRS
    + '<p key="{{ k }}" text="{{ v is string }}">' + VALUE + "</p>" + END + "</run>" + END
    + "</all>{% endif %}",
    "ids": EACH + "<a>{{ c.id }}<b>{{ f.arguments | tojson }}<c>" + END,
}  # fmt: skip
PROPERTIES = {
    "count": {"type": "integer"},
    "deep": {"type": "object", "properties": {"a": {"type": "array"}, "b": {"enum": ["x"]}}},
    "label": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "text": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["count"]}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "f2"}]
SCHEMAS = parse_offer(TOOLS).schemas
AWKWARD = {
    "count": -1,
    "deep": {"a": [True, "}"], "b": "x"},
    "label": "7",
    "text": " a\n<\"é\\'), ",
}
MADE = [Call("f", AWKWARD), Call("f2", {})]
ASK = {"role": "user", "content": "Q"}


def template_with(calls="", answer="{{ m.content }}", offer=OFFER, prompt=""):
    turn = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    turn += answer + calls + "{% else %}{{ m.content }}{% endif %}<|im_end|>" + END
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    return Template(offer + turn + prompt)


TEMPLATES = {name: template_with(calls) for name, calls in CALLS.items()}
TEMPLATES |= {name: built_in(name) for name in ("gemma4", "lfm2", "qwen3-coder")}


def listed(dialect):
    return [
        {"id": dialect.template_id(f"id{n}", call.name, n), "function": call._asdict()}
        for n, call in enumerate(MADE)
    ]


def prompt_of(template, messages, tools=TOOLS):
    vocabulary = small_vocabulary("bpe", wants_bos=False)
    offer = parse_offer(tools)
    prompt = chat_prompt(parse_messages(messages), template, vocabulary, context=9999, offer=offer)
    return prompt, spelled(vocabulary, prompt.tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_the_template_writes_is_read_back(name):
    dialect = dialect_named(markup_of(TEMPLATES[name]).dialect.name)  # as a saved generation has it
    answer = {"role": "assistant", "content": "", "tool_calls": listed(dialect)}
    text = TEMPLATES[name].render({"messages": [ASK, answer]})
    text = text.rpartition("model\n" if name == "gemma4" else "assistant\n")[2]
    text = text.partition("<|im_end|>")[0].removesuffix("<|tool_response>")
    for pieces in ([text.encode()], [bytes([byte]) for byte in text.encode()]):
        assert summed(pieces, dialect=dialect.name, tools=SCHEMAS) == ("", "", MADE)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_its_grammar_allows_a_right_call_and_no_wrong_one(name, choice):
    dialect = markup_of(TEMPLATES[name]).dialect
    vocabulary = ByteVocabulary(*markers_of(dialect))
    prompt = Prompt((1,), (), dialect=dialect)
    shape, _ = shape_of(prompt, vocabulary.markers, None, parse_offer(TOOLS, choice))
    check_grammar(shape.grammar)

    def allows(arguments):
        text = dialect.write([Call("f", arguments)]).encode().decode("latin-1")
        for marker, token in vocabulary.markers.items():
            text = text.replace(marker, chr(token))
        tokens, sequence = list(map(ord, text)), Sequence((1,), Settings(), 0, 999, shape=shape)
        mask = Grammars(vocabulary).mask(sequence)
        masks = ((mask.allowed(tokens[:n]), token) for n, token in enumerate(tokens))
        return all(allowed is None or allowed[token] for allowed, token in masks)

    assert allows(AWKWARD) and allows({"count": 1, "text": ""})
    assert not any(map(allows, [{}, {"count": "one"}, {"count": 1, "deep": {"b": "y"}}]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_calls_are_read_alike_however_they_are_split(name):
    dialect, chance = markup_of(TEMPLATES[name]).dialect, random.Random(0)
    patches = [
        *markers_of(dialect),
        *"{}[]()\"'\\,:= \n",
        "\\u12",
        "\\N{",
        "9" * 5000,
        "[" * 2000,
        "",
    ]
    for _ in range(150):
        text = dialect.write(MADE)
        at = chance.randrange(len(text))
        data = (text[:at] + chance.choice(patches) + text[at + chance.choice([0, 1, 7]) :]).encode()
        cuts = sorted(chance.choices(range(len(data)), k=40))
        pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = summed([data], dialect=dialect.name, tools=SCHEMAS)
        assert summed(pieces, dialect=dialect.name, tools=SCHEMAS) == whole
        json.dumps(whole, allow_nan=False, ensure_ascii=False).encode()


def test_a_damaged_frame_in_a_saved_file_is_refused_or_harmless():
    name, chance = markup_of(TEMPLATES["typed"]).dialect.name, random.Random(0)
    text, refused = dialect_named(name).write(MADE), 0
    for _ in range(300):
        frame = json.loads(name)
        level = chance.choice([frame, frame["arguments"]])
        level[chance.choice(list(level))] = chance.choice(
            ["", " ", "\0", "\1", "\0\1", "(", 1, None, []]
        )
        try:
            dialect = dialect_named(json.dumps(frame))
        except (ValueError, TypeError):
            refused += 1
        else:
            content, calls = split_calls(text, dialect, SCHEMAS, ())
            assert content or calls
    assert 0 < refused < 300


def test_a_model_with_an_unreadable_markup_is_given_no_other():
    template = template_with(EACH + "{{ f.arguments.values() | join }} by {{ f.name }}" + END)
    with pytest.raises(TemplateError, match=r"cannot read\. Leave the tools out"):
        prompt_of(template, [ASK])


def test_tools_that_the_template_does_not_list_are_offered_in_its_own_markup():
    _, text = prompt_of(template_with(CALLS["tags"], offer=""), [ASK])
    assert "<go>tool_name<k>argument</k><v>value</v></go>" in text and "tool_call" not in text


def test_calls_go_one_at_a_time_into_a_template_that_shows_only_the_first():
    template = template_with(CALLS["bare"].replace("m.tool_calls", "(m.tool_calls or [])[:1]"))
    calls = listed(DIALECTS["hermes"])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": call["id"]} for call in calls
    ]
    _, text = prompt_of(template, [ASK, {"role": "assistant", "tool_calls": calls}, *results])
    assert text.index("<do f>") < text.index("id0") < text.index("<do f2>") < text.index("id1")


def test_a_named_template_for_tools_is_used_only_with_them():
    template = replace(template_with(offer=""), for_tools=TEMPLATES["tags"])
    assert prompt_of(template, [ASK])[1].startswith("f;f2;")
    assert prompt_of(template, [ASK], None)[1].startswith("«<|im_start|>»user")


def test_thinking_and_the_wrappers_around_text_are_learnt():
    answer = "{% if m.thinking %}<on>mind<sep>{{ m.thinking }}<off>mind<sep>{% endif %}"
    markup = markup_of(template_with(answer=answer + "<on>text<sep>{{ m.content }}<off>text<sep>"))
    text = b"<on>mind<sep>Hm<off>mind<sep><on>text<sep>a <on> b<off>text<sep>"
    shape = {"thinking": Thinking(*markup.thinking, False), "wrappers": markup.wrappers}
    for pieces in ([text], [bytes([byte]) for byte in text]):
        assert summed(pieces, **shape) == ("Hm", "a <on> b", [])


def test_an_ordinary_template_has_no_wrappers():
    assert {markup_of(template).wrappers for template in TEMPLATES.values()} == {()}


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANALYSIS + "<|channel|>final<|message|>Yes", ("Hm", "Yes", [])),
        (ANALYSIS * 2 + "<|channel|>final<|message|>Yes", ("HmHm", "Yes", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (ANALYSIS + "<|channel|>analysis to=functions.g<|message|>{}", ("Hm", "", [("g", {})])),
        (" to=functions.g<|channel|>commentary json<|message|>{}", ("", "", [("g", {})])),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.g <|constrain|>json<|message|>{}",
            ("", "Wait.", [("g", {})]),
        ),
    ],
)
def test_harmonys_channels(text, expected):
    shape = {"thinking": Thinking(*harmony.THINKING, False), "wrappers": harmony.WRAPPERS}
    for pieces in ([text.encode()], [bytes([byte]) for byte in text.encode()]):
        assert summed(pieces, dialect="harmony", **shape) == expected


@pytest.mark.parametrize(
    ("wanted", "effort"), [(False, "low"), (True, None), ("medium", "medium"), ("max", "high")]
)
def test_harmony_has_efforts_and_no_off(wanted, effort):
    template = Template("{{ reasoning_effort }}{{ messages }}{# <|channel|> #}<|start|>assistant")
    assert thinking_variables(template, wanted).get("reasoning_effort") == effort


def test_an_effort_that_a_template_refuses_becomes_its_nearest():
    check = (
        "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'xhigh'] }}"
    )
    template = template_with(offer=check, prompt="<think>")
    efforts = [thinking_variables(template, one)["reasoning_effort"] for one in ("high", "max")]
    assert efforts == ["xhigh", "xhigh"]
