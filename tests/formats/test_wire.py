import json
import pickle

import pytest

from tenuto.core.errors import ContextOverflowError, LimitError, TemplateError, TenutoError
from tenuto.core.events import (
    Done,
    Failed,
    Logprob,
    Notice,
    PromptProgress,
    Result,
    Text,
    Timings,
    ToolCall,
)
from tenuto.formats import wire
from tenuto.text.template import RefusalError

LOGPROBS = (Logprob(7, b"\xf0", -0.5, (Logprob(8, b"a", -0.1),)),)
CALLS = (ToolCall("call_1", "f", {"tokens": "a", "piece": [1]}),)
TIMINGS = Timings(1, 2, 3.0, 4.0, 5, 6.0, 7.0)


def round_trip(event):
    return wire.decode(json.loads(json.dumps(wire.encode(event))))


@pytest.mark.parametrize(
    "event",
    [
        Notice("Mind this."),
        PromptProgress(9, 1, 4, 0.5),
        Text("é", (7,), LOGPROBS, "Hm", CALLS),
        Done(Result("é", (7,), "stop", True, 2**64 - 1, TIMINGS, LOGPROBS, 2, "Hm", CALLS)),
    ],
)
def test_events_come_back_equal(event):
    assert round_trip(event) == event


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (LimitError("Full."), LimitError),
        (RefusalError("No."), TemplateError),
        (ContextOverflowError(9, 8), ContextOverflowError),
    ],
)
def test_errors_keep_their_public_class(error, kind):
    back = round_trip(Failed(error)).error
    assert (type(back), str(back)) == (kind, str(error))


def test_an_uncounted_prompt_stays_a_lower_bound():
    error = ContextOverflowError(9, 8, at_least=True)
    for back in (round_trip(Failed(error)).error, pickle.loads(pickle.dumps(error))):
        assert back.at_least
        assert str(back).startswith("The prompt has at least 9 tokens, and the context holds 8")


def test_a_kind_that_is_no_error_is_never_made():
    assert type(wire.decode_error({"kind": "__doc__", "error": "x"})) is TenutoError
