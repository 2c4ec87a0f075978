"""Round trips through every chat template in a folder, and through the built-in ones.

    python benchmarks/dialects.py LLAMA_CPP/models/templates [--show]

The template writes calls with awkward arguments. Tenuto must read the same calls from that text,
wherever the stream is split, allow calls in its grammar, and put them back into the next prompt.
Thinking must stay out of the content. The exit status is 1 if anything is read wrongly.
"""

import argparse
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tenuto.core.errors import TemplateError, TenutoError
from tenuto.core.messages import parse_messages
from tenuto.core.sequence import Segment, Sequence
from tenuto.core.settings import Settings
from tenuto.decoding.grammar import Grammars
from tenuto.text.answer import AnswerParser
from tenuto.text.dialects import Call
from tenuto.text.dialects.pattern import shared_start
from tenuto.text.markup import markup_of
from tenuto.text.prompt import chat_prompt
from tenuto.text.shape import shape_of
from tenuto.text.template import BUILT_IN, Template, built_in
from tenuto.text.tools import parse_offer

ENDS = (
    "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<seed:eos>", "[e~[",
    "<|END_OF_TURN_TOKEN|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|ifm|im_end|>", "<sep>",
    "<|end_of_msg|>", "<end_of_sentence>", "<SPECIAL_12>", "<turn|>", "<|tool_response>", "<|eot|>",
    "<|role_end|>", "<|call|>", "<|return|>", "</assistant>", "<|calls|>", "<end_of_turn>",
    "<\uff5chy_eos:opensource\uff5c>", "<|content_model_end_sampling|>", "<|assistant_end|>",
)  # fmt: skip
MARKER = re.compile(r"<[|\uff5c][^<>\s]+?>|<[^<>\s]+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]")
TEXT, THOUGHT = "It is 7 < 8, so yes.", "First this.\n\nThen {that}."
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "filter": {"type": "object"},
    "items": {"type": "array", "items": {"type": "number"}},
    "label": {"type": "string"},
    "loud": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": {name: own | {"description": "Some."} for name, own in PROPERTIES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": SCHEMA}}
    for name in ("run", "run_all")
]
AWKWARD = {
    "code": "if a < b & c:\n\tprint(\"é\\n 🎉\", {'k': [1]})",
    "count": -7,
    "filter": {"name": 'it\'s, "so"}', "tags": [True, {"deep": 1.5}]},
    "items": [],
    "label": "42",
    "loud": False,
}
CALLS = [Call("run_all", AWKWARD), Call("run", {})]
ASK = {"role": "user", "content": "Go on."}


class Vocabulary:
    """Bytes, and a control token for each of a template's markers."""

    bos, wants_bos = None, False

    def __init__(self, source):
        self.markers = {text: i for i, text in enumerate({*ENDS, *MARKER.findall(source)}, 256)}
        self.size, self.eos = 256 + len(self.markers), self.markers["</s>"]
        self.end_tokens = frozenset(map(self.markers.get, ENDS))
        self._spellings = {token: text for text, token in self.markers.items()}
        self._cut = "|".join(map(re.escape, sorted(self.markers, key=len, reverse=True)))

    def piece(self, token):
        return bytes([token]) if token < 256 else b""

    def spelling(self, token):
        return self._spellings.get(token) or chr(token)

    def encode(self, text, *, markers=False):
        parts = re.split(f"({self._cut})", text) if markers else [text]
        tokens = ([self.markers[p]] if i % 2 else p.encode() for i, p in enumerate(parts))
        return [token for own in tokens for token in own]

    encode_continuation = encode

    def text(self, tokens):
        return b"".join(self.piece(t) or self.spelling(t).encode() for t in tokens).decode()


class Trial:
    def __init__(self, template):
        self.template, self.markup = template, markup_of(template)
        self.vocabulary = Vocabulary(template.source)
        self.think = True if self.markup.thinking else None

    def prompt(self, messages, offer=None):
        options = {"context": 10**6, "offer": offer, "think": self.think}
        return chat_prompt(parse_messages(messages), self.template, self.vocabulary, **options)

    def written(self, content, calls, offer):
        """The tokens that a model trained on this template writes, and whether they think."""
        prompt = self.prompt([ASK], offer)
        message = {"role": "assistant", "content": content, "tool_calls": self.listed(calls)}
        message |= dict.fromkeys(("thinking", "reasoning", "reasoning_content"), THOUGHT)
        variables = {"messages": [ASK, {k: v for k, v in message.items() if v != []}]}
        variables |= {"tools": TOOLS if offer else [], "bos_token": "", "eos_token": "</s>"}
        whole = self.template.render(
            variables | {"enable_thinking": True, "thinking": True, "add_generation_prompt": False}
        )
        texts = [
            one.rpartition(ASK["content"])[2]
            for one in (self.vocabulary.text(prompt.tokens), whole)
        ]
        answer = texts[1].removeprefix(shared_start(*texts))
        if calls and calls[0].name not in answer:  # it leaves them to its client
            answer = self.markup.dialect.write(calls)
        if (tags := prompt.thinking) and THOUGHT not in answer:
            answer = (
                tags.start * (not tags.begun)
                + THOUGHT
                + tags.end
                + answer.rpartition(tags.end)[2].replace(tags.start, "")
            )
        tokens = self.vocabulary.encode(answer, markers=True)
        ends = (i for i, token in enumerate(tokens) if token in self.vocabulary.end_tokens)
        return prompt, tokens[: next(ends, None)]

    def listed(self, calls):
        return [
            {
                "id": self.markup.dialect.template_id(f"call{n:05}", call.name, n),
                "type": "function",
                "function": call._asdict(),
            }
            for n, call in enumerate(calls)
        ]

    def sequence(self, prompt, offer):
        shape, _ = shape_of(prompt, self.vocabulary.markers, None, offer)
        return Sequence(prompt.tokens, Settings(), 0, 10**6, shape=shape)

    def read(self, sequence, tokens):
        """Thinking, content and calls. They must not depend on where the stream is split."""
        spelled = sequence.shape.spellings
        data = b"".join(spelled.get(t, "").encode() or self.vocabulary.piece(t) for t in tokens)
        splits = [[data[:at], data[at:]] for at in range(len(data))]
        results = []
        for parts in [*splits, [bytes([byte]) for byte in data]]:
            parser = AnswerParser(sequence)
            events = [*(parser.feed(Segment("", (), part)) for part in parts), parser.flush()]
            calls = [Call(c.name, c.arguments) for event in events for c in event.tool_calls]
            results.append(
                ("".join(e.thinking for e in events), "".join(e.text for e in events), calls)
            )
        assert all(result == results[0] for result in results), "the split matters"
        return results[0]

    def check_thinking(self):
        prompt, tokens = self.written(TEXT, [], None)
        thinking, content, _ = found = self.read(self.sequence(prompt, None), tokens)
        assert (thinking, content.strip()) == (THOUGHT, TEXT), found

    def check_tools(self):
        offer = parse_offer(TOOLS)
        for calls in [CALLS[:1], CALLS[1:], CALLS]:
            try:
                prompt, tokens = self.written("", calls, offer)
            except TemplateError:  # one call at a time
                if not calls[1:]:
                    raise
                continue
            shown = calls[: 1 + ("run" in self.vocabulary.text(tokens).replace("run_all", ""))]
            sequence = self.sequence(prompt, offer)
            _, content, read = found = self.read(sequence, tokens)
            assert (content.strip(), read) == ("", shown), found
        self.check_grammars(prompt)
        self.check_history(offer)

    def check_grammars(self, prompt):
        """Our own writing of a call is allowed, by choice or by force. A wrong key is not."""
        text = prompt.dialect.write([Call("run_all", AWKWARD | {"code": 'a "b"\n'})])
        prompt, grammars = replace(prompt, thinking=None), Grammars(self.vocabulary)
        for choice in "auto", "required":
            for written, wanted in (text, True), (text.replace("-7", "x7"), False):
                mask = grammars.mask(sequence := self.sequence(prompt, parse_offer(TOOLS, choice)))
                tokens = self.vocabulary.encode(written, markers=True)
                allows = ((n, mask.allowed(tokens[:n])) for n in range(len(tokens)))
                stop = next(
                    (n for n, one in allows if one is not None and not one[tokens[n]]), None
                )
                assert (stop is None) == wanted, (
                    choice,
                    wanted,
                    self.vocabulary.text(tokens[:stop]),
                    written,
                )
                del sequence

    def check_history(self, offer):
        calls = self.listed(CALLS)
        results = [
            {"role": "tool", "tool_call_id": c["id"], "content": f"R{n}!"}
            for n, c in enumerate(calls)
        ]
        answer = {"role": "assistant", "content": "Wait.", "thinking": THOUGHT, "tool_calls": calls}
        prompt = self.prompt([ASK, answer, *results], offer)
        text = self.vocabulary.text(prompt.tokens)
        assert prompt.dialect.texts[0] == self.markup.dialect.texts[0], "another dialect"
        assert all(word in text for word in ("Wait.", "R0!", "R1!", "-7")), text[-600:]


def verdicts(template):
    trial = Trial(template)
    checks = {"tools": trial.check_tools} if trial.markup.knows_tools else {}
    checks |= {"thinking": trial.check_thinking} if trial.think else {}
    for name, check in checks.items():
        try:
            check()
            yield f"{name}: pass", ""
        except TenutoError as error:
            yield f"{name}: refused", str(error)
        except AssertionError as error:
            yield f"{name}: WRONG", str(error)
    if not checks:
        yield "neither", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--show", action="store_true", help="say what went wrong")
    parser.add_argument("--only", default="", help="a part of the templates' names")
    given, names = parser.parse_args(), defaultdict(list)
    files = {p.stem: Template(p.read_text("utf-8")) for p in sorted(given.folder.glob("*.jinja"))}
    built_ins = {name: built_in(name) for name, (_, variables) in BUILT_IN.items() if variables}
    for kind, templates in ("", files), ("built-in, ", built_ins):
        for name, template in templates.items():
            if given.only not in name:
                continue
            for verdict, detail in verdicts(template):
                names[kind + verdict].append(name)
                if detail and given.show:
                    print(f"{name}, {verdict}: {detail:.500}")
    for verdict, own in sorted(names.items()):
        print(f"{len(own):3} {verdict}", *(own * ("pass" not in verdict)))
    sys.exit(any("WRONG" in verdict for verdict in names))


if __name__ == "__main__":
    main()
