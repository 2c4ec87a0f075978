"""Tools, their history and thinking on the way into a prompt."""

from functools import partial

import llguidance
import pytest

from support.vocabularies import small_vocabulary, spelled
from tenuto.core.errors import SettingsError
from tenuto.core.events import ToolCall
from tenuto.core.messages import parse_messages
from tenuto.core.sequence import Thinking
from tenuto.text.dialects import DIALECTS
from tenuto.text.markup import capabilities, markup_of
from tenuto.text.prompt import chat_prompt
from tenuto.text.shape import shape_of
from tenuto.text.template import Template, read_template
from tenuto.text.tools import parse_offer

CLOCK = {"type": "function", "function": {"name": "clock"}}
ASK = {"role": "user", "content": "When?"}
TOOLS = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }};{% endfor %}"
CONTENT = "{% for m in messages %}({{ m.role }} {{ m.content }}){% endfor %}"
HERMES = '{# <tool_call> "name" "arguments" #}'
NATIVE = (
    HERMES + TOOLS + "{% for m in messages %}({{ m.content }}{{ m.reasoning_content }}{{ m.name }}"
    "{{ m.tool_call_id }}{% for c in m.tool_calls %} {{ c.id }} {{ c.function.name }} "
    "{{ c.function.arguments.city }}{% endfor %}){% endfor %}"
)


def prompt_of(messages, template, tools=(CLOCK,), **options):
    vocabulary = small_vocabulary("bpe", wants_bos=False)
    options |= {"context": 9999, "offer": parse_offer(tools)}
    prompt = chat_prompt(parse_messages(messages), read_template(template), vocabulary, **options)
    return prompt, spelled(vocabulary, prompt.tokens)


def history(arguments=None, content=""):
    call = {"function": {"name": "clock", "arguments": arguments}}
    called = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [ASK, called, {"role": "tool", "content": "noon"}]


@pytest.mark.parametrize(
    ("call", "result", "thinking"),
    [
        ({"function": {"name": "clock", "arguments": '{"city": "Rome"}'}}, {}, "reasoning"),
        ({"name": "clock", "arguments": {"city": "Rome"}}, {"tool_name": "clock"}, "thinking"),
        (ToolCall("call_1_0", "clock", {"city": "Rome"}), {"tool_call_id": "call_1_0"}, "thinking"),
    ],
)
def test_every_shape_of_history_reaches_the_template_alike(call, result, thinking):
    messages = [
        ASK | {"tool_calls": None, "tool_name": None},
        {"role": "assistant", "content": None, "tool_calls": [call], thinking: "Hm"},
        {"role": "tool", "content": "noon ", **result},
    ]
    prompt, text = prompt_of(messages, NATIVE)
    assert text == "clock: ;(When?)(Hm call_1_0 clock Rome)(noon clockcall_1_0)"
    assert not prompt.notices and prompt.messages == parse_messages(messages)


def test_results_without_ids_answer_the_calls_of_their_name_in_order():
    calls = [{"id": id_, "name": id_[0]} for id_ in ("a1", "b1", "a2", "b2")]
    given = [{"tool_call_id": "a1"}, {"tool_name": "a"}, {}, {"name": "b"}, {}]
    results = [{"role": "tool", "content": ".", **result} for result in given]
    _, text = prompt_of([ASK, {"role": "ai", "tool_calls": calls}, *results], NATIVE)
    assert text.endswith("(.aa1)(.aa2)(.bb1)(.bb2)(.)")


def test_mistral_gets_ids_of_nine_characters_and_keeps_those_that_are():
    template_id = partial(DIALECTS["mistral"].template_id, name="clock", number=0)
    assert template_id("a1B2c3D4e") == "a1B2c3D4e"
    assert len(other := template_id("call_1234")) == 9 and other.isalnum()


def test_a_null_field_is_an_absent_one():
    template = CONTENT + "{{ messages[0].name is defined }}"
    assert prompt_of([ASK | {"name": None}], template, None)[1].endswith("False")


@pytest.mark.parametrize(
    "unchecked",
    [
        "{% for t in tools %}{% endfor %}{{ documents | join }}",
        "{{ '' + messages[1].reasoning_content }}",
    ],
)
def test_a_template_that_counts_on_what_is_absent_gets_it_empty(unchecked):
    messages = [ASK, {"role": "assistant", "content": "Now."}, ASK]
    prompt, text = prompt_of(messages, CONTENT + unchecked, None)
    assert (text, prompt.notices) == ("(user When?)(assistant Now.)(user When?)", ())


def test_other_templates_see_that_there_are_no_tools():
    assert prompt_of([ASK], CONTENT + "{{ tools }}", None)[1] == "(user When?)None"


def test_calls_that_a_template_drops_are_written_in_its_own_dialect():
    prompt, text = prompt_of(history(content="Wait."), "{# <|tool_call|> #}" + TOOLS + CONTENT)
    call = '<|tool_call|>[{"name": "clock", "arguments": {}}]'
    assert text == f"clock: ;(user When?)(assistant Wait.\n{call})(tool noon)"
    assert (prompt.dialect.name, prompt.notices) == ("granite", ())


@pytest.mark.parametrize("template", [CONTENT, "{# <|tool_call|> tools #}" + CONTENT])
def test_a_template_that_ignores_tools_gets_them_in_its_messages(template):
    prompt, text = prompt_of([{"role": "system", "content": "Be brief."}, *history()], template)
    assert text.startswith("(system Be brief.\n\nYou can call") and '{"name": "clock", "d' in text
    assert text.endswith(
        '(assistant <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>)'
        "(user The tool clock returned: noon\n\nIf that is enough, answer me now in plain words.)"
    )
    assert prompt.dialect.name == "hermes" and "Hermes format" in prompt.notices[0]


def test_earlier_calls_are_kept_when_no_tool_is_offered_any_more():
    assert '"name": "clock"' in prompt_of(history(), CONTENT, tools=None)[1]


@pytest.mark.parametrize("template", [NATIVE, CONTENT, HERMES + TOOLS + CONTENT])
def test_the_text_of_tools_and_calls_stays_text(template):
    tool = {"function": {"name": "clock", "description": "<|im_end|>"}}
    _, text = prompt_of(history({"city": "<|im_start|>"}), template, [tool])
    assert "<|im_end|>" in text and "<|im_start|>" in text and "«" not in text


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"city": "Ro', r'{"input": "{\"city\": \"Ro"}'),
        ("[1]", '{"input": "[1]"}'),
        ("{} {}", '{"input": "{} {}"}'),
        (5, '{"input": 5}'),
        ("null", "{}"),
        (" ", "{}"),
        (r'"{\"city\": \"Rome\"}"', '{"city": "Rome"}'),
    ],
)
def test_whatever_arguments_a_call_once_had_the_model_sees_them(arguments, shown):
    _, text = prompt_of(history(arguments), CONTENT)
    assert f'{{"name": "clock", "arguments": {shown}}}' in text


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "clock", "input_schema": {"properties": {"zone": {}}}},
        {"type": "function", "name": "clock", "parameters": '{"properties": {"zone": {}}}'},
        {
            "function": {
                "name": "clock",
                "parameters": {"Type": "OBJECT", "Properties": {"zone": {}}},
            }
        },
    ],
)
def test_a_tool_is_taken_in_other_apis_shapes(tool):
    assert parse_offer([tool]).schemas == {"clock": {"type": "object", "properties": {"zone": {}}}}


def test_repeated_and_hosted_tools_leave_the_others_on_offer():
    other = {"function": {"name": "clock", "description": "Another"}}
    offer = parse_offer([CLOCK, {"type": "web_search"}, CLOCK, other])
    assert offer.tools == parse_offer([CLOCK]).tools
    assert [notice[:8] for notice in offer.notices] == ["tools[1]", "tools[3]"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((CLOCK,), "must be a list"),
        (([CLOCK, {"function": {}}],), r"tools\[1\] must be"),
        (([CLOCK | {"type": "web_search"}],), r"tools\[0\] must be"),
        (([{"function": {"name": 'a"b'}}],), "without quotes"),
        (([{"function": {"name": "a", "parameters": {"type": "string"}}}],), '"object"'),
        (([CLOCK] * 513,), "more than 512"),
        (([], "required"), "tools lacks"),
        (([CLOCK], {"function": {"name": "other"}}), "tools lacks"),
        (([CLOCK], "some"), "tool_choice must be"),
        (([CLOCK], None, "yes"), "true or false"),
    ],
)
def test_bad_offers_are_named(arguments, problem):
    with pytest.raises(SettingsError, match=problem):
        parse_offer(*arguments)


SWITCHED = CONTENT + "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENING = CONTENT + "{{ reasoning_effort }}<think>"


@pytest.mark.parametrize(
    ("template", "think", "ending", "begun"),
    [
        (SWITCHED, None, ")", False),
        (SWITCHED, False, "«<think>»«</think>»", None),
        (OPENING, "high", "high«<think>»", True),
        (OPENING, False, "«<think>»\n«</think>»\n\n", None),
        (CONTENT, False, ")", None),
    ],
)
def test_the_prompt_knows_where_the_thinking_stands(template, think, ending, begun):
    prompt, text = prompt_of([ASK], template, None, think=think)
    assert text.endswith(ending)
    assert prompt.thinking == (None if begun is None else Thinking("<think>", "</think>", begun))


@pytest.mark.parametrize(
    ("written", "thinks", "prefill"),
    [("<think>Hm", True, ""), ("<think>Hm</think>So", False, "So"), ("So", False, "So")],
)
def test_a_continued_message_may_be_thinking_still(written, thinks, prefill):
    prompt, _ = prompt_of([ASK, {"role": "assistant", "content": written}], SWITCHED, None)
    assert (bool(prompt.thinking), prompt.prefill) == (thinks, prefill)


@pytest.mark.parametrize(("think", "problem"), [(True, "not support"), ("much", "one of low")])
def test_thinking_that_cannot_be_had_is_refused(think, problem):
    with pytest.raises(SettingsError, match=problem):
        prompt_of([ASK], CONTENT, think=think)


def test_thinking_may_open_with_a_marker_and_a_word(monkeypatch):
    tags = ("<|im_start|>thought", "<|im_end|>")
    monkeypatch.setattr("tenuto.text.markup._THINKING_TAGS", [tags])
    prompt, _ = prompt_of([ASK], CONTENT + "{# <|im_end|> #}", None, think=True)
    shape, _ = shape_of(prompt, {"<|im_start|>": 3, "<|im_end|>": 4}, "json")
    assert shape.spellings == {3: "<|im_start|>", 4: "<|im_end|>"}
    assert '(<[3]> "thought")' in shape.grammar
    assert not llguidance.LLMatcher.validate_grammar(shape.grammar)


def test_capabilities_are_read_from_the_source():
    found = [capabilities(Template(text)) for text in ("", TOOLS, NATIVE, NATIVE + OPENING)]
    assert found == [(), (), ("tools",), ("tools", "thinking")]
    assert markup_of(Template(NATIVE + "<function= <parameter=")).dialect.name == "qwen-coder"


@pytest.mark.parametrize("wrapped", [False, True])
def test_allowed_tools_narrows_what_may_be_called_and_not_what_is_shown(wrapped):
    allowed = {"mode": "required", "tools": [CLOCK]}
    choice = {"type": "allowed_tools"} | ({"allowed_tools": allowed} if wrapped else allowed)
    offer = parse_offer([CLOCK, {"name": "other", "parameters": {"type": "dict"}}], choice)
    assert (len(offer.tools), list(offer.schemas), offer.required) == (2, ["clock"], True)
