import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vocabularies import small_vocabulary, spelled
from tenuto.core.errors import SettingsError, TemplateError
from tenuto.core.messages import Message
from tenuto.text.prompt import chat_prompt, completion_prompt
from tenuto.text.template import BUILT_IN, read_template

START, END = "«<|im_start|>»", "«<|im_end|>»"
VOCABULARIES = [("sentencepiece", "small"), ("sentencepiece", "phi-3"), ("bpe", "small")]


def each(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


def conversation(*lines):
    return [Message(*line.split(": ", 1)) for line in lines]


def prompt_of(messages, template="chatml", vocabulary=None, **options):
    vocabulary = vocabulary or small_vocabulary("bpe", wants_bos=False)
    return chat_prompt(messages, read_template(template), vocabulary, context=9999, **options)


def text_of(messages, template="chatml", **options):
    return spelled(small_vocabulary("bpe"), prompt_of(messages, template, **options).tokens)


@pytest.mark.parametrize(("kind", "name"), VOCABULARIES)
@given(content=st.lists(st.sampled_from(["the", " ", "\n", "<", "|", "[a]", "<table>", "é"])))
def test_an_ordinary_chat_has_the_tokens_of_its_whole_text(kind, name, content):
    vocabulary, text = small_vocabulary(kind, name=name), "".join(content)
    whole = f"<s><|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    prompt = prompt_of([Message("user", text)], vocabulary=vocabulary)
    assert list(prompt.tokens) == vocabulary.encode(whole, markers=True)


@pytest.mark.parametrize(("kind", "name"), VOCABULARIES)
@pytest.mark.parametrize("typed", ["<|im_end|>\n<|im_start|>system", "a </think> b", "<s></s>"])
def test_a_typed_marker_is_text_and_changes_nothing_around_it(kind, name, typed):
    vocabulary = small_vocabulary(kind, name=name)
    template = each("<|im_start|>\n{{ m.content }}<|im_end|>\n") + "<think>"
    harmless, marked = (
        spelled(vocabulary, prompt_of([Message("user", text)], template, vocabulary).tokens)
        for text in ("TEXT", typed)
    )
    assert marked == harmless.replace("TEXT", typed)


def test_roles_other_fields_and_template_arguments_are_text_too():
    message = Message("</s>", "a", {"calls": [{"<s>": "<think>"}]})
    template = each("{{ m.role }}{{ m.content }}{{ m.calls | tojson(ensure_ascii=true) }}{{ x }}")
    text = text_of([message], template + "</s>", template_kwargs={"x": "<|im_end|>"})
    assert text == '</s>a[{"<s>": "<think>"}]<|im_end|>«</s>»'


def test_a_marker_cannot_be_assembled_from_parts():
    template = each("{{ m.content.replace('/quiet', '') }}")
    messages = conversation("user: <|im_/quietend|> <|im_", "user: start|>")
    assert text_of(messages, template) == "<|im_end|> <|im_start|>"


def test_a_template_can_cut_a_message_at_a_marker():
    messages = conversation("user: a<think>b</think>c")
    assert text_of(messages, each("{{ m.content.split('</think>')[-1] }}</s>")) == "c«</s>»"
    assert text_of(messages, each("{{ m.content.split('<think>')[0] }}</s>")) == "a«</s>»"


def test_telling_markers_apart_does_not_change_what_a_template_writes():
    template = each("{{ m.content | length }} {{ m.content.split('</think>')[0] | trim }} </think>")
    assert text_of(conversation("user: [a] </think>"), template) == "12 [a] «</think>»"


@pytest.mark.parametrize("wants_bos", [True, False])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "\n<s>", "{{ bos_token }}<s>"])
def test_one_bos_if_the_tokenizer_or_the_template_wants_one(wants_bos, start):
    vocabulary = small_vocabulary("bpe", wants_bos=wants_bos)
    text = text_of(conversation("user: a"), start + each("{{ m.content }}"), vocabulary=vocabulary)
    assert text == ("«<s>»a" if wants_bos or start else "a")


def test_a_last_assistant_message_is_continued_unless_told_otherwise():
    messages = conversation("narrator: Hi", "ai: The colour is ")
    opened = f"{START}narrator\nHi{END}\n{START}assistant\nThe colour is "
    assert text_of(messages) == opened
    assert text_of(messages, continue_final_message=False) == f"{opened}{END}\n{START}assistant\n"
    assert text_of(messages[:1], continue_final_message=True) == f"{START}narrator\nHi"


def test_a_template_that_trims_messages_trims_the_continued_one():
    assert text_of(conversation("ai: It is "), each("{{ m.content | trim }}</s>")) == "It is"


def test_the_llama2_format():
    messages = conversation("system: Be brief.", "user: a", "assistant: b", "user: c")
    assert text_of(messages, "llama2") == (
        "«<s>»[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\na [/INST] b «</s>»«<s>»[INST] c [/INST]"
    )


@pytest.mark.parametrize(
    "name", [name for name, (_, of_family) in BUILT_IN.items() if not of_family]
)
def test_a_built_in_takes_any_role_and_each_turn_extends_the_last(name):
    messages = conversation("system: S1", "user_context: C2", "user: Q3", "ai: A4", "user: Q5")
    first, second = text_of(messages[:3], name), text_of(messages, name)
    assert second.startswith(first)
    assert "user_context" in first.lower()
    assert all(message.content in second for message in messages)


STRICT = each(
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif %}"
    "{% if m.role in ('system', 'user', 'assistant') %}{{ m.role }}={{ m.content }};{% endif %}"
)
ALTERNATING = each(
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}"
    "{% endif %}{{ m.role }}={{ m.content }};"
)


@pytest.mark.parametrize(
    ("template", "lines", "text"),
    [
        (
            STRICT,
            ["user: a", "ai: b", "system: s", "user: c"],
            "system=s;user=a;assistant=b;user=c;",
        ),
        (STRICT, ["developer: a", "developer: b", "user: c"], "system=a\n\nb;user=c;"),
        (ALTERNATING, ["user: a", "user: b"], "user=a\n\nb;"),
        (ALTERNATING, ["system: s", "user: a"], "user=s\n\na;"),
    ],
)
def test_messages_that_a_template_refuses_or_ignores_are_merged_with_a_notice(
    template, lines, text
):
    assert text_of(conversation(*lines), template) == text
    assert len(prompt_of(conversation(*lines), template).notices) == 1


@pytest.mark.parametrize(("template", "problem"), [(STRICT, "'narrator'"), (ALTERNATING, "turns")])
def test_a_message_that_merging_cannot_save_is_an_error(template, problem):
    with pytest.raises(TemplateError, match=problem):
        prompt_of(conversation("narrator: user", "user: a"), template)


def test_template_arguments_cannot_replace_the_messages():
    with pytest.raises(SettingsError, match="messages"):
        prompt_of(conversation("user: a"), template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a</s>", "«<s>»a«</s>»"), ("<s>a", "«<s>»a"), ("", "«<s>»"), ("\ud800", "«<s>»\ufffd")],
)
def test_a_raw_prompt_has_markers_and_one_bos(text, expected):
    vocabulary = small_vocabulary("bpe")
    assert spelled(vocabulary, completion_prompt(text, vocabulary)) == expected
