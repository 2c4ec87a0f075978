"""The program that renders chat templates: a line of JSON in, a line of JSON out.

Jinja's sandbox keeps a template from running code, but not from computing `9 ** 9 ** 9` or filling
memory in one call. The operating system bounds those, which is why this is a process of its own.
It imports no more of Tenuto than `text.go`, so that it starts quickly.
"""

import faulthandler
import json
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from tenuto.text.go import is_go
from tenuto.text.go.chat import GoTemplate
from tenuto.text.go.syntax import GoSyntaxError

_NOT_ASCII = re.compile("[^\x00-\x7f\udc00-\udfff]")


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes no HTML, sorts no keys, and leaves tags in place."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=list, **options)
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template | GoTemplate:
    """Jinja templates are written for transformers, so these are its options and filters."""
    if is_go(source):
        return GoTemplate(source)
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any] | None, max_chars: int) -> tuple[str, str]:
    """An outcome and its text. Without `variables`, the template is only compiled."""
    try:
        template = compile_template(source)
        chunks = []
        for chunk in () if variables is None else template.generate(variables):
            chunks.append(chunk)
            max_chars -= len(chunk)
            if max_chars < 0:
                return "failed", "writes far more text than the conversation holds"
        return "rendered", "".join(chunks)
    except jinja2.TemplateSyntaxError as error:
        return "failed", f"is not valid Jinja (line {error.lineno}: {error.message!s:.200})"
    except GoSyntaxError as error:
        return "failed", f"is not a valid Go template ({error!s:.200})"
    except (MemoryError, RecursionError):
        return "failed", "needs too much memory"
    except Exception as error:
        return "refused", f"refused the conversation ({error!s:.200})"


def confine(memory_bytes: int) -> None:
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        import resource

        with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
        # The timer must end the process, whatever the starting thread had blocked or ignored.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])


def end_after(cpu_seconds: float) -> None:
    """0 is never. Windows' timer needs no GIL, but goes by the clock, so it allows for waiting."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    elif cpu_seconds:
        faulthandler.dump_traceback_later(4 * cpu_seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def serve(work: Callable[..., object]) -> None:
    confine(int(sys.argv[1]))
    for line in sys.stdin:
        *arguments, cpu_seconds = json.loads(line)
        end_after(cpu_seconds)
        outcome = work(*arguments)
        end_after(0)
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    serve(answer)
