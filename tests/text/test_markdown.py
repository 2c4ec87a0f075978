from hypothesis import given
from hypothesis import strategies as st

from tenuto.text.markdown import blocks
from tenuto.text.sandbox import FOR_MARKDOWN, Sandbox

PARTS = ["a", "b c", "🎉", "\n", "\n\n", "\r\n", "1. ", "- ", "> ", "# ", "*", "`", "```py\n", "|"]
PARTS += ["|-|-|\n", "[", "](u)", "![", "&amp;", "\\*", "    ", "\t", "---\n", "\0"]


def leaves(node):
    return [node] if "text" in node else [x for child in node["children"] for x in leaves(child)]


def places(source):
    return [(leaf["text"], leaf["at"]) for block in blocks(source) for leaf in leaves(block)]


def test_text_that_repeats_its_markup_is_found_after_that():
    assert places("1. 1") == [("1", 3)]
    assert places("```py\npy\n```") == [("py", 6), ("\n", 8)]
    assert places("[a](a) a") == [("a", 1), (" a", 6)]
    assert places("a &amp; b")[-1] == ("b", 8)


@given(st.lists(st.sampled_from(PARTS), max_size=14).map("".join))
def test_places_go_forward_and_lie_in_the_source(source):
    found = [leaf["at"] for block in blocks(source) for leaf in leaves(block)]
    assert found == sorted(found), source
    assert all(0 <= at <= len(source) for at in found)


def test_a_text_that_takes_too_long_ends_only_its_process():
    hurried = Sandbox(share_of_time=0.001, program="markdown.py")
    assert hurried.call("```py\n" + "a = 1\n" * 40_000) == ("failed", "takes too long")
    assert FOR_MARKDOWN.call("*a*") == ("rendered", blocks("*a*"))
