# ruff: noqa: RUF001
import pytest

from tenuto.text.phrases import Splitter


def split(chunks, unit):
    splitter = Splitter(unit)
    pieces = [piece for chunk in chunks for piece in splitter.feed(chunk)]
    return [*pieces, rest] if (rest := splitter.flush()) else pieces


@pytest.mark.parametrize(
    "marked",
    [
        "Pi is 3.14 or so. |It never ends! |Does it? |No.",
        "Ask Dr. Smith or Mrs. J. Doe, e.g. Monday. |So do I. |The U.S. Army does too.",
        "See https://example.com/a.B?x=1,2!Y now. |Or www.Example.org. |Then stop.",
        "Steps:\n|1. Mix it. |Stir.\n|2. Bake it.\n\n|**3. Eat** it.",
        "Do this: 1. Mix it 2. Bake it. |I am 25. |See Fig. 3 and No. 7. |Done.",
        'She said "Go." |Then (he went.) |"Why?" she asked. |Well... maybe.',
        "你好。|“今天很好！”|真的吗？！|圆周率是3.14。|はい。",
        "Answer: 4. |That is all.",
        "---\nTitle\n|## Part one\n|Text",
    ],
)
def test_sentences(marked):
    assert split([marked.replace("|", "")], "sentence") == marked.split("|")


@pytest.mark.parametrize(
    "marked",
    [
        "Yes, of course, |at 10:30, the price is 1,000 dollars, |as we said. |Fine.",
        "The sky looks blue because the air scatters |short waves more than the long ones.",
        "It was written many years ago by Dr. Smith |and his friends.",
        "今天天气很好，|我们去公园散步吧，|好吗？",
        "見る https://ja.wikipedia.org/wiki/東京都の歴史と文化 |です",
        "这是一个没有任何标点符号|的很长的句子",
    ],
)
def test_phrases_start_short(marked):
    assert split([marked.replace("|", "")], "phrase") == marked.split("|")
