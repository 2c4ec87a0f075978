"""Lookup in the answers that the same client got before. A right guess shows in the timing, so
only generations that may share every cached token share these: those with one secret salt."""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable

from tenuto.core.model import Logits
from tenuto.core.sequence import Sequence
from tenuto.decoding.drafters.drafter import Drafter, Guess
from tenuto.decoding.drafters.lookup import LONGEST, as_guess, as_text, find

_CLIENTS = 256
_TOKENS = 2**15  # of each
_ANSWERS = 256


class EarlierAnswers:
    """One model's, in memory only."""

    def __init__(self) -> None:
        self._by_client = OrderedDict[Hashable, deque[list[int]]]()  # longest unused first
        self._lock = threading.Lock()

    def join(self, client: Hashable, answer: list[int]) -> str:
        """That client's answers so far, for `find`. Later ones will see `answer` as it grows."""
        with self._lock:
            answers = self._by_client.setdefault(client, deque(maxlen=_ANSWERS))
            self._by_client.move_to_end(client)
            if len(self._by_client) > _CLIENTS:
                self._by_client.popitem(last=False)
            while len(answers) > 1 and sum(map(len, answers)) > _TOKENS:
                answers.popleft()
            text = as_text([token for one in answers for token in (*one[-_TOKENS:], -1)])
            answers.append(answer)
            return text


class Earlier(Drafter):
    def __init__(self, answers: EarlierAnswers, adapter: Hashable) -> None:
        self._answers, self._adapter = answers, adapter
        self._own: list[int] = []
        self._text: str | None = None

    def guess(self, branch: Sequence) -> Guess | None:
        if not self._text:
            return None
        return as_guess(find(as_text(branch.tokens[-LONGEST:]), self._text), "earlier", branch)

    def checked(self, tokens: list[int], logits: Logits, written: Sequence) -> None:
        settings = written.settings
        if settings.cache_salt:
            if self._text is None:
                client = settings.cache_salt, settings.user, self._adapter
                self._text = self._answers.join(client, self._own)
            self._own += written.tokens[len(written.prompt) + len(self._own) :]
