"""The interactive chat and its commands.

Every turn sends the whole conversation. The engine computes only what is new in it, and leaves
out the oldest turns once it outgrows the context, so a saved chat is always complete.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

from tenuto.cli import show
from tenuto.cli.answer import print_speed, say, stream
from tenuto.cli.current import CurrentModel
from tenuto.cli.editor import unquoted
from tenuto.cli.inputs import read_image
from tenuto.cli.options import CASCADE_FIELDS, adjusted
from tenuto.cli.source import ChatModel
from tenuto.cli.transcript import ChatState, means_a_chat, saved_names
from tenuto.core import team
from tenuto.core.errors import SettingsError, TenutoError
from tenuto.core.events import Result
from tenuto.core.images import Image
from tenuto.core.messages import Message
from tenuto.store.teams import without_credentials

HELP = '''\
/clear              Forget the conversation; keep the system prompt and the settings
/image FILE         Send a picture with your next message
/system [TEXT]      Show or set the system prompt; /system "" removes it
/set [NAME [VALUE]] Show the settings, or change one; with no value, restore its default
/set small MODEL    Let a smaller model write what it is sure of; /set cascade off ends that
/set [no]think      Let a model that can think do so first, or not
/set verbose|quiet  Show all the timings after each answer, or one line
/set [no]history    Keep what you type for next time, or not
/save NAME          Save the chat under a name, or to a path; /save! replaces another chat
/load [NAME]        Go on with a saved chat, or list them
/load MODEL         Go on with another model
/show PART          Show the model's info, system, parameters, template, modelfile or license
/stats              Show the model, the context in use and the last answer's speed
/bye                Leave (or Ctrl-D)

Ctrl-C stops an answer. For several lines, press Alt-Enter, or put them between """ and """.'''

_COMMAND = re.compile(r"/([a-z?]+!?)(?:\s+(.*))?", re.DOTALL)


_PARTS = ("info", "system", "parameters", "template", "modelfile", "license")


@dataclass
class Showing:
    """What is shown or kept besides the answers."""

    verbose: bool = False
    thinking: bool = True
    history: bool = True


class ChatLoop:
    def __init__(
        self,
        current: CurrentModel,
        transcript: ChatState,
        think: bool | None = None,
        images: tuple[Image, ...] = (),
        showing: Showing | None = None,
    ) -> None:
        self._current, self._showing = current, showing or Showing()
        self._images = images  # for the next message
        self._transcript = transcript
        self._think = think
        self._last: Result | None = None
        self._told: set[str] = set()
        self._commands: dict[str, Callable[[str], None]] = {
            "clear": self._clear,
            "image": self._image,
            "system": self._system,
            "set": self._set,
            "save": self._save,
            "save!": lambda name: self._save(name, force=True),
            "load": self._load,
            "show": self._show,
            "stats": self._stats,
            "help": lambda _: say(HELP),
            "?": lambda _: say(HELP),
        }

    @property
    def _model(self) -> ChatModel:
        return self._current.model

    def run(self, entries: Iterable[str]) -> None:
        """Handles what the user enters. Neither an error nor Ctrl-C ends the chat."""
        say(f"Chatting with {self._model.name}. /help lists the commands, /bye leaves.")
        for entry in map(str.strip, entries):
            if entry in ("/bye", "/exit", "/quit"):
                return
            try:
                self._handle(entry)
            except TenutoError as error:
                say(f"Error: {error}")
            except KeyboardInterrupt:
                say("")

    def _handle(self, entry: str) -> None:
        if command := _COMMAND.fullmatch(entry):
            name, argument = command.groups("")
            if name not in self._commands:
                raise SettingsError(f"There is no command /{name}. /help lists them.")
            self._commands[name](argument)
        elif text := unquoted(entry):
            self._ask(text)

    def _ask(self, text: str) -> None:
        transcript = self._transcript
        images, self._images = self._images, ()
        messages = (*transcript.messages, Message("user", text, images=images))
        think: dict[str, Any] = {} if self._think is None else {"think": self._think}
        reply = self._current.chat(
            messages, system=transcript.system, **think, **transcript.settings
        )
        self._last = result = stream(reply, show_thinking=self._showing.thinking, told=self._told)
        if result.text or result.finish_reason != "cancelled":
            transcript.messages = (*messages, Message("assistant", result.text))
        print_speed(result, verbose=self._showing.verbose)
        say("")

    def _clear(self, _: str) -> None:
        self._start(ChatState(self._transcript.system, self._transcript.settings))
        say("Cleared the conversation.")

    def _image(self, path: str) -> None:
        if not path:
            raise SettingsError("Name a picture: /image FILE.")
        as_dragged = path if os.path.lexists(path) else re.sub(r"\\(?=\W)|^['\"]|['\"]$", "", path)
        self._images += (read_image(as_dragged),)
        say("It will be sent with your next message.")

    def _system(self, text: str) -> None:
        if text:
            self._transcript.system = "" if text in ('""', "''") else unquoted(text)
        system = self._model.system if self._transcript.system is None else self._transcript.system
        say(f"System prompt: {system}" if system else "No system prompt is set.")

    def _set(self, argument: str) -> None:
        name, value = _first_word(argument)
        if name == "parameter":  # Ollama's spelling
            name, value = _first_word(value)
        if name == "system":
            self._system(value)
            return
        if name in ("think", "nothink"):
            self._think = name == "think" and value != "false"
            say(f"think = {json.dumps(self._think)}")
            return
        if name in ("verbose", "quiet"):
            self._showing.verbose = name == "verbose"
            say(f"verbose = {json.dumps(self._showing.verbose)}")
            return
        if name in ("history", "nohistory"):
            self._showing.history = name == "history"
            say(f"history = {json.dumps(self._showing.history)}")
            return
        name = {"num_predict": "max_tokens"}.get(name, name.replace("-", "_"))
        changes = self._transcript.settings
        if name in CASCADE_FIELDS:
            name, changes = "cascade", changes | {"cascade": self._cascade_with(name, value)}
        elif name:
            changes = changes | {name: _parse(name, value)}
        settings = self._model.defaults.updated(changes)
        self._transcript.settings = {k: v for k, v in changes.items() if v is not None}
        values = without_credentials(vars(settings))
        for shown in [name] if name else [setting.name for setting in fields(settings)]:
            say(f"{shown} = {json.dumps(team.as_json(values[shown]))}")

    def _cascade_with(self, name: str, text: str) -> dict[str, Any] | None:
        own = self._model.defaults.cascade
        cascade = self._model.defaults.updated(self._transcript.settings).cascade or own
        if not text and name == "small":
            return None
        value = _parse(name, text) if text else getattr(own or team.Cascade, name)
        return adjusted(cascade, {name: value}, way_out="/set small MODEL")

    def _save(self, name: str, *, force: bool = False) -> None:
        if not name:
            raise SettingsError("Give the chat a name: /save NAME.")
        say(f"Saved to {self._transcript.save(name, self._model.name, force=force)}.")

    def _load(self, name: str) -> None:
        if not name:
            say("\n".join(saved_names()) or "There are no saved chats. /save NAME makes one.")
            return
        if not means_a_chat(name):
            self._load_model(name)
            return
        self._start(ChatState.load(name))
        say(f"Loaded {len(self._transcript.messages)} messages.")
        for message in self._transcript.messages[-2:]:
            say(f"{message.role}: {message.content}")

    def _load_model(self, name: str) -> None:
        """A mistyped name starts no download."""
        from tenuto.store import Store

        if not (self._current.source.host or Store().find(name)):
            raise SettingsError(
                f"There is no saved chat or model {name!r}. /load lists the chats, and "
                "`tenuto list` the models."
            )
        self._current.change_to(name)
        self._start(self._transcript)
        kept = " The conversation goes on, unless you /clear it." * bool(self._transcript.messages)
        say(f"Chatting with {self._model.name}.{kept}")

    def _show(self, part: str) -> None:
        if part not in _PARTS:
            raise SettingsError(f"Say what to /show: {', '.join(_PARTS)}.")
        if part in ("system", "parameters"):  # as they are in this chat
            self._commands["system" if part == "system" else "set"]("")
        elif self._current.source.host:
            self._stats("")
        else:
            flags = {"license_only" if part == "license" else part: True} if part != "info" else {}
            show.command(self._current.source.model, **flags)

    def _stats(self, _: str) -> None:
        model, last, used, left_out = self._model, self._last, 0, ""
        if last:
            used = last.timings.cache_n + last.timings.prompt_n + last.timings.predicted_n
            left_out = f", {last.truncated_messages} left out" if last.truncated_messages else ""
        known = [name for name in ("threads", "kernels", "url") if hasattr(model, name)]
        how = ", ".join(f"{name}: {getattr(model, name)}" for name in known)
        say(f"Model:    {model.name} ({how})")
        say(f"Messages: {len(self._transcript.messages)}{left_out}")
        say(f"Context:  {used}{f' of {model.context}' if model.context else ''} tokens")
        if last:
            say(f"Seed:     {'unknown' if last.seed == -1 else last.seed}")
            print_speed(last)

    def _start(self, transcript: ChatState) -> None:
        self._transcript, self._last, self._told = transcript, None, set()


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *re.split(r"\s*=\s*|\s+", text, maxsplit=1), ""
    return word, rest


def _parse(name: str, text: str) -> object:
    """A setting's value: JSON, or else the text itself. None restores the default."""
    if name == "stop" and not text.startswith(('"', "[")):
        return text or None
    if name == "cascade" and text == "off":
        return False
    for convert in (json.loads, float):
        try:
            return convert(text)
        except (ValueError, RecursionError):
            continue
    return text or None
