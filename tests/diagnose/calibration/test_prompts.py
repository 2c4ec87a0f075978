import pytest

from tenuto import SettingsError
from tenuto.diagnose.calibration.experiment import ExperimentOptions
from tenuto.diagnose.calibration.prompts import Problem, read_prompts

SAVED = '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "no"}]'


def read(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return read_prompts(folder / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.txt", " a \r\n\r\n{b}\u2028c", [("a", None), ("{b}\u2028c", None)]),
        ("p.txt", "a\rb", [("a", None), ("b", None)]),
        ("p.txt", "42", [("42", None)]),
        ("p.txt", '{"Prompt": "a"}\n{"question": "b", "answer": 0}\n', [("a", None), ("b", "0")]),
        (
            "p.jsonl",
            '"a"\n{"turns": ["b", "c"], "answer": "1+1\\n#### 2"}',
            [("a", None), ("b", "2")],
        ),
        ("p.jsonl", f'{{"messages": {SAVED}}}', [("a", None)]),
        ("p.json", '[\n "a",\n {"prompt": "b"}\n]', [("a", None), ("b", None)]),
    ],
)
def test_files_as_people_save_them(name, text, expected, encoding, tmp_path):
    prompts = read(tmp_path, name, text, encoding)
    assert sorted((one.messages[-1].content, one.answer) for one in prompts) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2: this is not JSON"),
        ('{"prompt": "a"}\n\n{"text": "b"}', "line 3: there is no prompt"),
        ('{"prompt": 3}', "item 1: there is no prompt"),
        ('{"prompt": "a", "answer": [1]}', "answer must be"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "only the assistant"),
        ('{"messages": [3]}', "item 1: "),
    ],
)
def test_a_mistake_is_located(text, cause, tmp_path):
    with pytest.raises(SettingsError, match=cause):
        read(tmp_path, "p.jsonl", text)


@pytest.mark.parametrize(
    ("answer", "text", "right"),
    [
        ("1200", "So 3 * 400 = $1,200.00.", True),
        ("$5", "It is 8-5", True),
        ("5", "It is -5.", False),
        ("72", "72, so it is 172", False),
        ("72", "I do not know.", False),
        ("New York", "It is new\nyork, I think.", True),
        ("no", "I do not know.", False),
        ("北京", "首都是北京。", True),
        (None, "Anything", None),
    ],
)
def test_marking(answer, text, right):
    assert Problem((), answer).is_answered_by(text) is right


def test_answers_are_as_long_as_time_allows_unless_they_are_marked():
    assert [ExperimentOptions([Problem(())], 9).length(tokens) for tokens in (1, 80.5, 1e9)] == [
        32,
        80,
        256,
    ]
    assert ExperimentOptions([Problem((), "4")], 9).length(1) == 512
    assert ExperimentOptions([Problem((), "4")], 9, max_tokens=7).length(80) == 7
