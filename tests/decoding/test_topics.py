import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenuto
from tenuto.core.team import EMBEDDER, Specialist
from tenuto.decoding.examples import CODE, GENERAL, MATH
from tenuto.decoding.topics import Topics
from tenuto.store import Store

MATHS, CODER = Specialist("m", "math"), Specialist("c", "code")
COOK = Specialist("k", examples=("stew", "stew stew"))

AXES = ("tale", "sums", "loop", "stew", "join")
KNOWN = {
    text: axis for axis, texts in zip(AXES, (GENERAL, MATH, CODE), strict=False) for text in texts
}


class Words:
    """An embedder with an axis for each of five words, which notes what it is asked."""

    def __init__(self):
        self.calls = []

    def __call__(self, texts):
        assert all(text.strip() for text in texts)
        self.calls.append(list(texts))
        rows = np.array([[KNOWN.get(t, t).count(axis) for axis in AXES] for t in texts]) + 1e-3
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def sentence(**counts):
    return " ".join(word for word, count in counts.items() for _ in range(count)) + ". "


TALE, SUMS, STEW = sentence(tale=16), sentence(sums=16), sentence(stew=16)


def writers(topics, question, parts):
    chosen = [topics.choose(question, "", None)]
    for end in range(len(parts)):
        chosen.append(topics.choose(question, "".join(parts[: end + 1]), chosen[-1]))
    return chosen


@pytest.mark.parametrize(
    ("specialists", "wanted"),
    [
        ([], [None, None, None]),
        ([MATHS, CODER], [None, 0, 1]),
        ([CODER], [None, None, 0]),
        ([COOK, CODER, MATHS, MATHS], [None, 2, 1]),
    ],
)
def test_a_question_goes_to_its_specialist_or_else_to_the_general_model(specialists, wanted):
    topics = Topics(specialists, Words())
    assert [topics.choose(word, "", None) for word in ("tale", "sums", "loop")] == wanted


def test_examples_define_a_topic_or_add_to_a_built_in_one():
    topics = Topics([COOK, Specialist("m", "math", ("join",))], Words())
    assert [topics.choose(word, "", None) for word in AXES] == [None, 1, None, 0, 1]


def test_a_narrow_topic_leaves_the_other_code_to_the_coder():
    topics = Topics([CODER, Specialist("sql", examples=("loop join", "loop join join"))], Words())
    assert [topics.choose(text, "", None) for text in ("loop", "loop join")] == [0, 1]


def test_the_choice_changes_and_changes_back():
    parts = [TALE, SUMS, SUMS, TALE, STEW, TALE]
    assert writers(Topics([MATHS, COOK], Words()), "tale", parts) == [
        *(None, None, 0, 0),
        *(None, 1, None),
    ]


def test_a_narrow_lead_does_not_replace_the_writer():
    topics = Topics([MATHS], Words())
    for text, leader in [(sentence(sums=9, tale=8), 0), (sentence(sums=8, tale=9), None)]:
        assert topics.choose(text, "", None) == leader
        assert [topics.choose("", text, current) for current in (None, 0)] == [None, 0]


def test_a_specialist_outlasts_one_short_sentence_of_another_kind():
    parts = [SUMS, sentence(tale=9), sentence(tale=9)]
    assert writers(Topics([MATHS], Words()), "sums", parts) == [0, 0, 0, None]


def test_fragments_change_nothing():
    topics = Topics([MATHS], Words())
    assert writers(topics, " ", ["\n", "sums.", "\n\n"]) == [None] * 4
    assert writers(topics, "tale", [TALE, "sums."]) == [None] * 3


def test_a_block_of_code_is_the_coders_whatever_it_says():
    parts = [TALE, "\n```python\n", SUMS + "\n", TALE * 500, "\n```\n", "tale.\n", TALE]
    assert writers(Topics([MATHS, CODER], Words()), "tale", parts) == [
        *(None, None, 1, 1, 1),
        *(None, None, None),
    ]


def test_the_coder_stays_after_a_block_if_the_prose_was_about_code():
    parts = [sentence(loop=16), "\n```\n", "x\n```\n"]
    assert writers(Topics([CODER], Words()), "loop", parts) == [0] * 4


def test_nobody_takes_over_inside_a_block():
    assert Topics([MATHS, COOK], Words()).choose("", "```\n" + SUMS, 1) == 1
    assert Topics([MATHS], Words()).choose("", "```\n" + SUMS, None) is None
    assert Topics([CODER, Specialist("sql", "code", ("join",))], Words()).choose("", "```", 1) == 1


@pytest.mark.parametrize(
    ("text", "is_open"),
    [
        ("1. ```sh\n", True),
        ("   ```\r\nx\r\n   ```\r\n", False),
        ("Like so: ```python\n", True),
        ("Like so: ```python\nx\n```\n", False),
        ("````md\n```\n", True),
        ("```\n```python\n", True),
        ("```\nx\n```\n```\n", True),
        ("```x```\n", False),
        ("Type ``` to begin.\n", False),
    ],
)
def test_what_opens_and_closes_a_block(text, is_open):
    assert Topics([CODER], Words()).choose("", text + TALE, None) == (0 if is_open else None)


def test_a_call_embeds_at_most_one_short_text_and_the_cache_is_bounded():
    embed = Words()
    topics = Topics([MATHS], embed)
    embed.calls.clear()
    question = "the " * 10_000 + "sums"
    assert [topics.choose(question, "", None) for _ in range(2)] == [0, 0]
    assert topics.choose("tale", "sums " * 10_000, None) == 0
    assert [len(call) for call in embed.calls] == [1, 1]
    assert all(len(text) <= 600 for (text,) in embed.calls)
    for number in range(1000):
        topics.choose(f"tale {number}", "", None)
    embed.calls.clear()
    topics.choose(question, "", None)
    assert len(embed.calls) == 1


def test_a_choice_depends_on_neither_earlier_calls_nor_threads():
    rng = np.random.default_rng(0)
    parts = [sentence(**dict(zip(AXES, rng.integers(0, 9, 5), strict=True))) for _ in range(40)]
    calls = [("tale", part, current) for part in parts for current in (None, 0, 1, 2)]
    team = [MATHS, CODER, COOK]
    first, second = Topics(team, Words()), Topics(team, Words())
    wanted = [first.choose(*call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: second.choose(*call), calls[::-1])) == wanted[::-1]
    assert len(set(wanted)) > 2


@pytest.mark.real
def test_all_minilm_tells_the_topics_apart(kept_home):
    cook = Specialist("k", examples=("How long should I boil an egg?", "A recipe for lentil soup"))
    questions = {
        "Write a haiku about autumn.": None,
        "How many people live in Canada?": None,
        "Ravi stacks 9 crates of 14 melons and drops 5 melons. How many are whole?": 0,
        "Reverse a linked list in C.": 1,
        "How do I thicken a sauce?": 2,
    }
    story = (
        "One night a storm cut the island off from the coast. There were 84 liters of oil, and the "
        "lamp burned 6 a night, so 84 / 6 = 14 nights. Marta sighed with relief, took her lantern "
        "and climbed the winding stairs in the dark."
    )
    with tenuto.Embedder(Store(kept_home).resolve(EMBEDDER)) as model:
        topics = Topics([MATHS, CODER, cook], lambda texts: model.embed(texts).vectors)
        assert {text: topics.choose(text, "", None) for text in questions} == questions
        parts = re.split(r"(?<=\.)(?= )", story)
        assert writers(topics, "Tell me a story.", parts) == [None, None, 0, None]
