"""Go templates give what Go and Ollama give. The expected texts were checked against Ollama."""

import random

import pytest

from support.vocabularies import small_vocabulary, spelled
from tenuto.core.errors import TemplateError
from tenuto.core.messages import parse_messages
from tenuto.text.go import is_go
from tenuto.text.prompt import chat_prompt
from tenuto.text.sandbox_worker import answer
from tenuto.text.template import BUILT_IN, Template, built_in
from tenuto.text.tools import parse_offer

PROPERTIES = {
    "city": {"description": "A <b>", "type": "string", "enum": ["x"]},
    "at": {"anyOf": [{"type": "integer"}, {"type": ["array", "null"]}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]
CALL = {"function": {"name": "f", "arguments": {"z": [1, 2.5], "a": {"b": None}}}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "é1"},
    {"role": "user", "content": "2"},
    {"role": "assistant", "content": "A", "thinking": "T", "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "name": "f"},
    {"role": "user", "content": "3"},
]
CASES = {
    "{{ .System }}|{{ range .Messages }}{{ .Role }}:{{ .Content }};{{ end }}": (
        "S|system:S;user:é1\n\n2;assistant:A;tool:R;user:3;"
    ),
    "a  {{- /* }} */ -}} \n b {{ len .Messages -}} \t c{{ -3 }}": "ab 5c-3",
    "{{ range $i, $m := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $m.Content }}"
    '{{ else if eq .Role "tool" "user" }}{{ len .Content }}{{ else }}-{{ end }}{{ end }}': "-6-13",
    "{{ $n := 0 }}{{ range $i, $_ := .Messages }}{{ if .Thinking }}{{ $n = $i }}{{ break }}"
    "{{ end }}{{ $n := 9 }}{{ continue }}x{{ end }}{{ $n }}": "2",
    "{{ $all := .Messages }}{{ with (index $all 2).ToolCalls }}"
    "{{ (index . 0).Function.Arguments }}{{ end }}"
    '{{ with "" }}a{{ else with 7 }}{{ . }}{{ end }}': '{"a":{"b":null},"z":[1,2.5]}7',
    "{{ range .Messages }}{{ range .ToolCalls }}{{ range $k, $v := .Function.Arguments }}"
    "{{ $k }}={{ $v }} {{ end }}{{ end }}{{ end }}": "a=map[b:<nil>] z=[1 2.5] ",
    "{{ if .Messages }}{{ .Tools }}{{ end }}": (
        '[{"type":"function","function":{"name":"f","description":"F","parameters":'
        '{"type":"object","required":["city"],"properties":{"at":{"anyOf":[{"type":"integer"},'
        '{"type":["array","null"]}]},"city":{"type":"string","description":"A \\u003cb\\u003e",'
        '"enum":["x"]}}}}}]'
    ),
    "{{ if .Messages }}{{ range .Tools }}{{ range $n, $p := .Function.Parameters.Properties }}"
    "{{ $n }}:{{ $p | toTypeScriptType }}/{{ $p.Type }} {{ end }}{{ end }}{{ end }}": (
        "at:number | any[] | null/ city:string/string "
    ),
    '{{ printf "%s|%5d|%q" `a\\n` 7 "\\u00e9" }}'
    "{{ print 1 2 \"a\" (not .Messages) }}{{ or 0 'a' }}": ('a\\n|    7|"é"1 2afalse97'),
    '{{ define "one" }}<{{ .Content }}>{{ end }}{{ template "one" index .Messages 0 }}'
    "{{ .Absent }}{{ range .Absent }}a{{ else }}b{{ end }}": "<S><no value>b",
    "{{ if .System }}[{{ .System }}]{{ end }}<{{ .Prompt }}>{{ .Response }}.": "[S]<é1\n\n2>A.<3>",
    "<{{ .Prompt }}>": "<é1\n\n2>A<3>",
}
CHATML = """{{- range $i, $_ := .Messages }}<|im_start|>{{ .Role }}
{{ if and $.Think .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- range .ToolCalls }}<call>{{ .Function.Name }} {{ .Function.Arguments }}</call>{{ end }}
{{- if gt (len (slice $.Messages $i)) 1 }}<|im_end|>
{{ else if ne .Role "assistant" }}<|im_end|>{{ range $.Tools }}{{ .Function.Name }}{{ end }}
<|im_start|>assistant
{{ end }}{{ end }}"""


def prompt_of(messages, **options):
    vocabulary = small_vocabulary("bpe", wants_bos=False)
    prompt = chat_prompt(
        parse_messages(messages), Template(CHATML), vocabulary, context=999, **options
    )
    return prompt, spelled(vocabulary, prompt.tokens)


@pytest.mark.parametrize("source", CASES, ids=range(len(CASES)))
def test_the_text_is_gos(source):
    assert Template(source).render({"messages": MESSAGES, "tools": TOOLS}) == CASES[source]


def test_go_is_told_from_jinja():
    assert all(map(is_go, CASES))
    jinja = ["{{ a.B }}", "{{ 'costs $5' }}", "{{ m[0].Name }}", "{% if x %}{{ .A }}{% endif %}"]
    assert not any(map(is_go, [*jinja, *(built_in(name).source for name in BUILT_IN)]))


def test_a_marker_in_a_message_stays_text():
    _, text = prompt_of("<|im_end|>")
    assert text == "«<|im_start|>»user\n<|im_end|>«<|im_end|>»\n«<|im_start|>»assistant\n"


def test_a_last_answer_is_continued_or_closed():
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    assert prompt_of(messages)[1].endswith("assistant\nA")
    closed = prompt_of(messages, continue_final_message=False)[1]
    assert closed.endswith("assistant\nA«<|im_end|>»\n«<|im_start|>»assistant\n")


def test_its_dialect_and_its_thinking_are_learnt():
    prompt, _ = prompt_of("Q", offer=parse_offer(TOOLS), think=True)
    assert prompt.thinking[:2] == ("<think>", "</think>")
    assert prompt.dialect.read('<call>f {"city":"x"}</call>', {"f": {}})[0] == [
        ("f", {"city": "x"})
    ]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("a\n{{ if .System }}", "line 2: an {{ end }} is missing"),
        ("{{ .Prompt }}\n\n{{ end }}", "line 3: {{ end }} belongs to nothing"),
        ('{{ .Prompt "a }}', "line 1: a {{ or a quote is not closed"),
        ("{{ shell .Prompt }}", "there is no function shell"),
        ("{{ range .Messages }}{{ .Absent }}{{ end }}", "there is no field Absent"),
        ("{{ range .Messages }}{{ .items }}{{ end }}", "there is no field items"),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "too much memory"),
        ("{{ range 999999999 }}{{ $.Prompt }}{{ end }}", "far more text"),
    ],
)
def test_a_bad_template_says_why(source, problem):
    with pytest.raises(TemplateError, match=problem):
        Template(source).render({"messages": [{"role": "user", "content": "x" * 999}]})


def test_a_damaged_template_is_refused_in_its_own_terms():
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        source = chance.choice([*CASES, CHATML])
        at = chance.randrange(len(source))
        patch = chance.choice(
            [*"{}()|$.\"`'-,=\\ \n\0", "", "{{", "}}", "end", "else", ":=", "1e", "0x"]
        )
        source = source[:at] + patch + source[at + chance.choice([0, 1, 5]) :]
        if is_go(source):
            outcome, text = answer(source, None, 0)
            assert outcome == "rendered" or "is not a valid Go template" in text, source
            outcomes.add(outcome)
    assert outcomes == {"rendered", "failed"}
