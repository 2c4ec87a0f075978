"""Prompts from a spreadsheet."""

import pytest

from tenuto import SettingsError
from tenuto.diagnose.calibration.prompts import read_prompts


def read(folder, name, text):
    (folder / name).write_bytes(text.encode("utf-8-sig"))
    return {one.messages[-1].content: one.answer for one in read_prompts(folder / name)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'prompt,answer\r\n"Hi, you",1.5\r\nWhy?,\r\n'),
        ("p.csv", "sep=;\nMy prompts;;\n\nid;Answer; Question \n1;1.5;Hi, you\n;;\n2;;Why?"),
        ("p.tsv", "prompt\texpected answer\t\nHi, you\t1.5\t\nprompt\texpected answer\t\nWhy?"),
        ("p.txt", 'prompt, answer\n"Hi, you", 1.5\nWhy?'),
    ],
)
def test_the_header_and_the_answers_are_no_prompts(name, text, tmp_path):
    assert read(tmp_path, name, text) == {"Hi, you": "1.5", "Why?": None}


def test_one_column_keeps_its_commas_and_lines(tmp_path):
    text = 'prompt\nHi, you\n"Say ""a""\nand b"'
    assert read(tmp_path, "p.csv", text) == {"Hi, you": None, 'Say "a"\nand b': None}


@pytest.mark.parametrize("answer", ["-1200", "\u22121200", "-1.2E+03", "-\uff11200", '"-1,200.0"'])
def test_a_number_as_a_spreadsheet_writes_it(answer, tmp_path):
    (path := tmp_path / "p.csv").write_text(
        f"```csv\nprompt,answer\nHow much?,{answer}\n```", "utf-8"
    )
    [prompt] = read_prompts(path)
    assert (prompt.is_answered_by("It is -1200."), prompt.is_answered_by("1200")) == (True, False)


def test_plain_lines_are_no_table(tmp_path):
    lines = ["Question, if I may ask one, is this", "prompt", "a,b"]
    assert set(read(tmp_path, "p.txt", "\n".join(lines))) == set(lines)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Why?,Because\n", "line 1: no column is named prompt"),
        ("prompt,answer\n", "holds no prompts"),
        ("prompt,question\na,b", "line 1: the columns prompt and question"),
        ('prompt,answer\n"a\nb",c\nHi, you,2', "line 4: there are more cells"),
        ('prompt,answer\n"Why?,1\nHow?,2', "line 2: this is not CSV"),
        ("prompt,answer\nWhy?,2\nTotal,2", "line 3: this is a row of totals"),
        ("prompt,answer\nWhy?,(12)", "line 2: the answer .12. may be a negative"),
        ("prompt,answer\n,2", "line 2: the row has no prompt"),
        ("prompt;answer\nHow far?;1,500", "line 2: the comma in the answer 1,500"),
    ],
)
def test_a_mistake_is_located(text, cause, tmp_path):
    with pytest.raises(SettingsError, match=cause):
        read(tmp_path, "p.csv", text)
