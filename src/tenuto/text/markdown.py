"""Markdown as a tree, in which each piece of text says where it was in the source.

The page builds its elements from that, so it can mark each token, and never parses markup. This
runs in a sandbox, since some of Pygments' patterns take very long on odd code.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from tenuto.text.sandbox_worker import serve

Node: TypeAlias = dict[str, Any]  # {text, at} or {tag, children}, with perhaps more

_PARSER = MarkdownIt("js-default")  # with tables, and with HTML left as text
_LINE_END = re.compile(r"\r\n?|\n")
_LINK_END = re.compile(r"\]\((?:[^()\n]|\([^()\n]*\)){0,2000}\)")
_MARKUP_CHARS = 12  # the most that lie between two characters of a text, as in an entity
_KINDS: dict[Any, str] = {
    Token.Comment: "comment",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Tag: "keyword",
    Token.Generic.Deleted: "keyword",
    Token.String: "string",
    Token.Generic.Inserted: "string",
    Token.Number: "number",
    **dict.fromkeys((Token.Name.Function, Token.Name.Class, Token.Name.Builtin), "name"),
}


class _Tree:
    """The parser knows only each block's lines. Within those, texts are looked for in order."""

    def __init__(self, source: str) -> None:
        self._source, self._at, self._end = source, 0, len(source)
        self._lines = [0, *(end.end() for end in _LINE_END.finditer(source)), len(source)]

    def blocks(self) -> Iterator[Node]:
        for block in SyntaxTreeNode(_PARSER.parse(self._source)).children:
            start = self._lines[block.map[0]] if block.map else self._at
            yield from (node | {"start": start} for node in self._nodes(block))

    def _nodes(self, node: SyntaxTreeNode) -> Iterator[Node]:
        if node.map:
            self._at, self._end = max(self._at, self._lines[node.map[0]]), self._lines[node.map[1]]
        match node.type:
            case "inline":
                self._skip_to(node)
                yield from self._children(node)
            case "text":
                yield from self._text(node.content)
            case "softbreak" | "hardbreak":
                yield from self._text("\n")
            case "code_inline":
                yield {"tag": "code", "children": [*self._text(node.content)]}
            case "fence" | "code_block":
                yield self._code(node)
            case "link" | "image":  # a picture becomes a link to it, and so is never fetched
                children = self._children(node)
                if end := _LINK_END.search(self._source, self._at, self._end):
                    self._at = end.end() if end.start() - self._at < 4 else self._at
                address = node.attrs.get("href") or node.attrs.get("src")
                label = children or [{"text": address, "at": self._at}]
                yield {"tag": "a", "href": address, "children": label}
            case _:
                align = str(node.attrs.get("style", "")).removeprefix("text-align:")
                own = {"align": align or None, "first": node.attrs.get("start")}
                given = {name: value for name, value in own.items() if value is not None}
                yield {"tag": node.tag, "children": self._children(node), **given}

    def _children(self, node: SyntaxTreeNode) -> list[Node]:
        return [one for child in node.children for one in self._nodes(child)]

    def _skip_to(self, inline: SyntaxTreeNode) -> None:
        """Past an item's number, which its text may repeat."""
        if inline.map and inline.parent and inline.parent.type == "paragraph":
            line, end = inline.content.partition("\n")[0], self._lines[inline.map[0] + 1]
            self._at = max(self._at, self._source.rfind(line, self._at, end))

    def _code(self, node: SyntaxTreeNode) -> Node:
        language = next(iter(node.info.split()), "")
        if node.type == "fence" and node.map:
            self._at = self._lines[node.map[0] + 1]
        try:
            lexer = get_lexer_by_name(language)
        except ClassNotFound:
            lexer = TextLexer()
        runs = [(kind, text) for _, kind, text in lexer.get_tokens_unprocessed(node.content)]
        if "".join(text for _, text in runs) != node.content:  # some lexers drop or add text
            runs = [(Token.Text, node.content)]
        children: list[Node] = []
        for kind, text in runs:
            name = next((name for family, name in _KINDS.items() if kind in family), None)
            pieces = [*self._text(text)]
            children += [{"tag": "span", "kind": name, "children": pieces}] if name else pieces
        return {"tag": "pre", "language": language[:40], "children": children}

    def _text(self, text: str) -> Iterator[Node]:
        for line in text.splitlines(keepends=True):
            is_verbatim = self._source.find(line, self._at, self._end) >= 0
            for part in [line] if is_verbatim else line:
                end = self._end if is_verbatim else self._at + _MARKUP_CHARS
                if (at := self._source.find(part, self._at, end)) >= 0:
                    self._at = at + len(part)
                yield {"text": part, "at": at if at >= 0 else self._at}


def blocks(source: str) -> list[Node]:
    """Each has the `start` of its first line. Places are counted in code points."""
    return list(_Tree(source).blocks())


if __name__ == "__main__":
    serve(lambda source: ("rendered", blocks(source)))
