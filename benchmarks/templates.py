"""Compares Tenuto's prompts with transformers', for every chat template under a folder.

    python benchmarks/templates.py LLAMA_CPP/models [--show]

It reads .jinja files and the templates inside GGUF files. `--python` names an interpreter that has
transformers, if this one does not. The exit status is 1 if any difference has no known reason.
"""

import argparse
import difflib
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tenuto.core.errors import TenutoError
from tenuto.core.messages import parse_messages
from tenuto.formats.header import read_header
from tenuto.text.markup import markup_of, thinking_variables
from tenuto.text.prompt import chat_prompt
from tenuto.text.template import Template
from tenuto.text.tools import parse_offer

BOS, EOS = "<|bos|>", "<|eos|>"
TYPED = "⟦TYPED⟧"  # stands for all the markers of a template, between these brackets
UNKNOWN = "A DIFFERENCE WITHOUT A KNOWN REASON"
REFERENCE = """
import json, sys
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
bos, eos, requests = json.load(sys.stdin)
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.BPE()), bos_token=bos, eos_token=eos
)
def render(request):
    try:
        return tokenizer.apply_chat_template(tokenize=False, **request)
    except Exception:
        return None
print(json.dumps(list(map(render, requests))))
"""


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


CITY = {"type": "string", "description": "Its name, such as <Zürich>"}
DAYS = {"type": "integer", "description": "How far ahead"}
SCHEMA = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Forecasts the weather.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]
SYSTEM, ASK = said("system", "Be brief."), said("user", "Will it rain in Zürich?")
TURNS = [message for n in "123" for message in (said("user", f"Q{n}"), said("assistant", f"A{n}"))]


def called(*cities, result='{"rain": true}'):
    functions = {f"call0000{n}": {"city": city, "days": 2} for n, city in enumerate(cities)}
    calls = [
        {"id": key, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for key, arguments in functions.items()
    ]
    results = [said("tool", result, tool_call_id=c["id"], name="weather") for c in calls]
    return [said("assistant", "", tool_calls=calls), *results]


CASES = {
    "one turn": {"messages": [ASK]},
    "a system message": {"messages": [SYSTEM, ASK]},
    "many turns": {"messages": [SYSTEM, *TURNS, ASK]},
    "tools offered": {"messages": [ASK], "tools": TOOLS},
    "a call and its result": {"messages": [SYSTEM, ASK, *called("Genève")], "tools": TOOLS},
    "two calls, and a later turn": {
        "messages": [ASK, *called("Bern", "Chur"), said("assistant", "Yes."), ASK],
        "tools": TOOLS,
    },
    "thinking on": {"messages": [ASK], "think": True},
    "thinking off": {"messages": [ASK], "think": False},
    "earlier thinking": {"messages": [ASK, said("assistant", "No.", reasoning_content="Hm."), ASK]},
    "null fields": {"messages": [ASK, said("assistant", "No.", name=None, tool_calls=None), ASK]},
    "a continued message": {"messages": [ASK, said("assistant", "It will ")]},
    "non-ASCII text": {"messages": [said("user", ' Ça "va" & 你好 🎉\u2028\\ <b>\r\nЁжик\n')]},
    "typed control tokens": {"messages": [said("user", TYPED), *TURNS[1:4], said("user", TYPED)]},
    "typed control tokens in a result": {
        "messages": [SYSTEM, ASK, *called("Bern", result=TYPED)],
        "tools": TOOLS,
    },
}


class Letters:
    """A tokenizer that loses nothing: a token is a character, or a marker of the template."""

    bos, eos, wants_bos = -1, -2, False
    end_tokens = frozenset({eos})

    def __init__(self, source):
        found = re.findall(r"<[^\s<>{}'\"\\]{2,40}>|\[/?[A-Z_]{3,}\]", source)
        self._spellings = list(dict.fromkeys([BOS, EOS, *found]))
        self.markers = {text: ~index for index, text in enumerate(self._spellings)}
        self._token = re.compile("|".join([*map(re.escape, self.markers), "."]), re.DOTALL)

    def spelling(self, token):
        return self._spellings[~token] if token < 0 else chr(token)

    def encode(self, text, *, markers):
        parts = self._token.findall(text) if markers else text
        return [self.markers.get(part) or ord(part) for part in parts]

    def has_typed_marker(self, tokens):
        shape = "".join("\0" if token < 0 else chr(token) for token in tokens)
        return bool(re.search("⟦[^⟧]*\0", shape))

    def encode_as_typed(self, text):
        parts = enumerate(re.split("(⟦.*?⟧)", text))
        return [token for n, part in parts for token in self.encode(part, markers=n % 2 == 0)]


def sources(folder):
    for path in sorted(folder.rglob("*")):
        if path.suffix == ".jinja":
            yield path.stem, path.read_text(encoding="utf-8")
        elif path.suffix == ".gguf":
            for key, value in read_header(path).metadata.items():
                if re.fullmatch(r"tokenizer\.chat_template(\.\w+)?", key):
                    yield path.stem + key.removeprefix("tokenizer.chat_template"), value


def with_markers(case, source):
    typed = json.dumps(f"⟦{' '.join(Letters(source).markers)}⟧")
    return json.loads(json.dumps(case).replace(json.dumps(TYPED), typed))


def request_of(source, case):
    """For transformers, which leaves to its caller the two names that turn thinking on."""
    continues = case["messages"][-1]["role"] == "assistant"
    return {
        "conversation": case["messages"],
        "chat_template": source,
        "tools": case.get("tools"),
        "add_generation_prompt": not continues,
        "continue_final_message": continues,
        **{name: case["think"] for name in ("enable_thinking", "thinking") if "think" in case},
    }


def compare(source, case, theirs):
    """The kind of outcome, and Tenuto's prompt or error. `theirs` is None for a refusal."""
    letters = Letters(source)
    try:
        prompt = chat_prompt(
            parse_messages(case["messages"]), Template(source), letters, context=10**6,
            offer=parse_offer(case.get("tools")), think=case.get("think"),
        )  # fmt: skip
    except TenutoError as error:
        if theirs is None:
            return "both refuse", ""
        if "cannot read" in str(error):
            return "tools are refused, since their calls cannot be read", ""
        unread = case.get("think") and not markup_of(Template(source)).thinking
        return "thinking is refused, for want of known tags" if unread else UNKNOWN, str(error)
    ours = "".join(map(letters.spelling, prompt.tokens))
    if letters.has_typed_marker(prompt.tokens):
        return UNKNOWN, ours
    if theirs is not None and list(prompt.tokens) == letters.encode_as_typed(theirs):
        return "the same tokens", ""
    return reason(source, case, ours, theirs) or UNKNOWN, ours


def reason(source, case, ours, theirs):
    """Why the two differ on purpose, if they do."""
    if lost(case, ours):
        return None
    if theirs is None:
        return "only transformers refuses"
    if lost(case, theirs):
        return "transformers' prompt lacks a message, a tool or a call"
    if "tools" in case and "You can call these tools" in ours:
        return "tools are in the Hermes format, since the template has none"
    if (
        "reasoning_effort" in thinking_variables(Template(source), case.get("think", False))
        and "think" in case
    ):
        return "think is given as an effort, since the template has no switch"
    tags = markup_of(Template(source)).thinking if case.get("think") is False else None
    if tags and ours.removeprefix(theirs).strip() == tags[1]:
        return "thinking that the template opens regardless is closed"
    return None


def lost(case, prompt):
    """Whether it lacks any words, tool or argument of the conversation."""
    messages = [message for message in case["messages"] if message["role"] != "tool"]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    wanted = [message["content"].strip() for message in messages]
    wanted += [call["function"]["arguments"]["city"] for call in calls]
    wanted += [tool["function"]["description"] for tool in case.get("tools", ())]
    return any(text not in prompt for text in wanted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--show", action="store_true", help="Print every difference.")
    arguments = parser.parse_args()
    templates = dict(sources(arguments.folder))
    trials = {
        f"{name}: {title}": (source, with_markers(case, source))
        for name, source in templates.items()
        for title, case in CASES.items()
    }
    request = json.dumps([BOS, EOS, [request_of(*trial) for trial in trials.values()]])
    output = subprocess.check_output([arguments.python, "-c", REFERENCE], input=request, text=True)
    outcomes = Counter()
    for (title, trial), theirs in zip(trials.items(), json.loads(output), strict=True):
        kind, ours = compare(*trial, theirs)
        outcomes[kind] += 1
        if kind == UNKNOWN or (ours and arguments.show):
            lines = difflib.unified_diff((theirs or "").split("\n"), ours.split("\n"), n=0)
            print(f"{title}: {kind}", *list(lines)[3:], "", sep="\n")
    print(f"{len(templates)} templates, {len(CASES)} conversations each")
    for kind, count in outcomes.most_common():
        print(f"{count:5}  {kind}")
    sys.exit(UNKNOWN in outcomes)


if __name__ == "__main__":
    main()
