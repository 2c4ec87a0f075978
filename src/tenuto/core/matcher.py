"""llguidance's grammar matcher, called through the C interface that its package exports.

Its Python classes keep the GIL while they index a vocabulary, which stops every stream in the
process for up to a second. ctypes lets go of the GIL in each call.
"""

import ctypes
import re
import weakref
from collections.abc import Callable, Collection, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tenuto.core.errors import EngineError

SPECIAL = b"\xff"  # as a token's first byte, it keeps that token out of all text

_Encode = ctypes.CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t, POINTER(c_uint32), c_size_t)


class _TokenizerInit(ctypes.Structure):
    """`LlgTokenizerInitV2` in llguidance.h."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", POINTER(c_uint32)),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", _Encode),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
        ("tok_eos_extra", POINTER(c_uint32)),
        ("tok_eos_extra_count", c_uint32),
    )


class _ConstraintInit(ctypes.Structure):
    """`LlgConstraintInit`, with its `LlgParserLimits` written out."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
        ("later_limits", c_uint64 * 32),  # room for those that a later version adds
    )


_FUNCTIONS = {
    "new_tokenizer_v2": (c_void_p, POINTER(_TokenizerInit), c_char_p, c_size_t),
    "free_tokenizer": (None, c_void_p),
    "constraint_init_set_defaults": (None, POINTER(_ConstraintInit), c_void_p),
    "new_matcher": (c_void_p, POINTER(_ConstraintInit), c_char_p, c_char_p),
    "free_matcher": (None, c_void_p),
    "matcher_get_error": (c_char_p, c_void_p),
    "matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
    "matcher_consume_tokens": (c_int32, c_void_p, POINTER(c_uint32), c_size_t),
    "matcher_validate_tokens": (c_int32, c_void_p, POINTER(c_uint32), c_size_t),
    "matcher_rollback": (c_int32, c_void_p, c_size_t),
    "matcher_is_stopped": (c_bool, c_void_p),
}


class TokenIndex:
    """An index of `pieces`, the bytes of each token. Any number of threads may share it.

    `encode` gives the tokens of text that a grammar forces.
    """

    def __init__(
        self, pieces: Sequence[bytes], ends: Collection[int], encode: Callable[[bytes], list[int]]
    ) -> None:
        def write(
            _: int, data: int, size: int, target: "ctypes._Pointer[c_uint32]", room: int
        ) -> int:
            tokens = encode(ctypes.string_at(data, size))
            for index, token in enumerate(tokens[:room]):
                target[index] = token
            return len(tokens)

        self.size, self._write = len(pieces), _Encode(write)
        first_end, *other_ends = sorted(ends)
        init = _TokenizerInit(
            struct_size=ctypes.sizeof(_TokenizerInit),
            vocab_size=self.size,
            tok_eos=first_end,
            token_lens=_numbers(list(map(len, pieces))),
            token_bytes=b"".join(pieces),
            tokenize_assumes_string=True,
            tokenize_fn=self._write,
            tok_eos_extra=_numbers(other_ends),
            tok_eos_extra_count=len(other_ends),
        )
        error = ctypes.create_string_buffer(300)
        self.pointer = _library().llg_new_tokenizer_v2(init, error, len(error))
        if not self.pointer:
            raise EngineError(f"This model's vocabulary cannot follow a schema: {error.value!r}.")
        weakref.finalize(self, _library().llg_free_tokenizer, self.pointer).atexit = False


class Matcher:
    """A position in a Lark grammar, for one thread at a time. It never raises: see `problem`."""

    def __init__(self, tokenizer: TokenIndex, grammar: str) -> None:
        self._llg, self._tokenizer, init = _library(), tokenizer, _ConstraintInit()
        self._llg.llg_constraint_init_set_defaults(init, tokenizer.pointer)
        init.log_stderr_level, init.verbose_errors = 0, False
        # An object with as many optional properties as a schema may have needs more than usual.
        init.max_items_in_row *= 10
        init.step_max_items *= 10
        init.step_lexer_fuel *= 10
        self._pointer = self._llg.llg_new_matcher(init, b"lark", grammar.encode())
        weakref.finalize(self, self._llg.llg_free_matcher, self._pointer).atexit = False

    @property
    def problem(self) -> str | None:
        """Why it cannot go on, without the excerpt of a grammar that the user never saw."""
        if (error := self._llg.llg_matcher_get_error(self._pointer)) is None:
            return None
        if error.startswith(b"NoExtension"):
            return "no value satisfies it"
        reason = re.split(r"\n *\d+ \||<non-verbose/>", error.decode(errors="replace"))[0]
        reason = re.sub(
            r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable .*", "", reason
        )
        return "".join(filter(str.isprintable, " ".join(reason.split())))[:300].removesuffix(".")

    @property
    def is_stopped(self) -> bool:
        return bool(self._llg.llg_matcher_is_stopped(self._pointer))

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        size = self._tokenizer.size
        words = np.zeros(-(-size // 32), "<u4")
        self._llg.llg_matcher_compute_mask_into(self._pointer, words.ctypes.data, words.nbytes)
        return np.unpackbits(words.view(np.uint8), count=size, bitorder="little").view(np.bool_)

    def accepts(self, tokens: Sequence[int]) -> bool:
        taken = self._llg.llg_matcher_validate_tokens(self._pointer, _numbers(tokens), len(tokens))
        return bool(taken == len(tokens))

    def consume(self, tokens: Sequence[int]) -> None:
        self._llg.llg_matcher_consume_tokens(self._pointer, _numbers(tokens), len(tokens))

    def roll_back(self, count: int) -> None:
        self._llg.llg_matcher_rollback(self._pointer, count)


def problem_with(grammar: str) -> str | None:
    """Why llguidance refuses `grammar`, or None. The grammar must name no token ids."""
    matcher = Matcher(_bytes_tokenizer(), grammar)
    matcher.allowed()  # finds a grammar that nothing can even start
    return matcher.problem


@cache
def _bytes_tokenizer() -> TokenIndex:
    return TokenIndex([*(bytes([byte]) for byte in range(255)), SPECIAL + b"end"], [255], list)


def _numbers(values: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(values))(*values)


@cache
def _library() -> ctypes.CDLL:
    from llguidance import _lib

    library = ctypes.CDLL(_lib.__file__)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, f"llg_{name}")
        function.restype, function.argtypes = result, arguments
    return library
