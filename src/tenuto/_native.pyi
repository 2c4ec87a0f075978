"""Our C++: kernels that attach to ggml, sampling, and what Python cannot do amid a step."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]:
    """Those that we have kernels for and this processor can run, fastest first. None on Windows."""

def attach(find_symbol: Callable[[str], int], /) -> None:
    """Registers with ggml, once. `find_symbol` gives an address, or 0. Raises RuntimeError."""

def packed_buffer_type() -> int:
    """The address of the ggml buffer type that packs weights for the entered accelerator."""

def borrowed_buffer_type() -> int:
    """Likewise, for weights that stay where they are. Their data starts with that address."""

def abi_facts() -> dict[str, int]:
    """C expressions over ggml's headers, and the values that the bridge takes them to have."""

class Trail:
    """What some steps of one sequence fed into its recurrent state."""

    def clear(self) -> None: ...
    def replay(
        self, accelerator: Accelerator, state: bytearray, tokens: int, position: int, /
    ) -> None:
        """Takes libllama's copy of the state before those steps past their first `tokens`, of which
        the last is at `position`. Raises RuntimeError for a state of another kind."""

class Accelerator:
    """Inside its `with` block, what this thread has ggml load and compute is ours."""

    trail: Trail | None  # records the steps. The caller keeps it alive.

    def __init__(
        self, instruction_set: str, mapped: bool = False, nodes: Mapping[int, Sequence[int]] = {}
    ) -> None:
        """`mapped`: its weights are larger than memory, and are read as products need them.
        `nodes`: the processors of each NUMA node that is to own a share of every matrix."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def cut_output(self, blocks: bytes, block_tokens: int, /) -> None:
        """From now on, the tokens of a block whose byte is 0 get minus infinity, at no cost. With
        no bytes, all get their logits. `block_tokens` is a multiple of 32."""

    @property
    def instruction_set(self) -> str: ...
    @property
    def tuned_types(self) -> list[int]:
        """The weight types that can be packed."""
    @property
    def scratch_bytes(self) -> int:
        """The most working memory that an operation has needed."""
    @property
    def declined(self) -> str:
        """A node that ran on stock code whose result depends on the batch, or ""."""
    @property
    def misread(self) -> str:
        """Packed weights that a node read as if they were plain, or ""."""

class Breaks:
    """`callback` and `address` are a libllama context's `cb_eval` and its data."""

    def begin(self, pause: Callable[[], None], seconds: float, /) -> None:
        """Until `end`, a step calls `pause` at most that often, and stops if it raises."""

    def end(self) -> None:
        """Raises what `pause` raised."""

    @property
    def attentions(self) -> int:
        """How many layers of attention the step has come to."""

    @property
    def callback(self) -> int: ...
    @property
    def address(self) -> int: ...

class FileWatch:
    """While it lives, a read of a mapping of these files gives zeros instead of SIGBUS.

    It works on Linux. Elsewhere it sees nothing.
    """

    def __init__(self, descriptors: list[int], /) -> None: ...
    @property
    def written(self) -> bool:
        """Whether this machine has written to one, whatever became of its size and time."""
    @property
    def unreadable(self) -> bool:
        """Whether a mapping has given zeros, because a file was cut short or its disk failed."""

def tokens_with(wanted: int, get_attributes: int, vocabulary: int, size: int, /) -> dict[int, int]:
    """The tokens that have any `wanted` attribute, each with all of its own. The second and third
    arguments are the addresses of `llama_vocab_get_attr` and of a `llama_vocab`."""

def skip_strings(data: bytes, count: int, /) -> tuple[int, int]:
    """Of `count` GGUF strings, the bytes that those whose lengths lie in `data` take, and how many
    strings are left."""

def likeliest(logits: NDArray[np.float32], count: int, /) -> list[int]:
    """Token ids, best first."""

def sample(
    logits: NDArray[np.float32],
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    position: int,
    /,
) -> int:
    """A token id, or -1 if the logits are no distribution."""
