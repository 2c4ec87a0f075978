"""A model's weights, loaded by libllama into the memory that the chosen kernels want."""

import ctypes
import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import llama_cpp

from tenuto import _native
from tenuto.backend import kernels, library
from tenuto.backend.vocabulary import Vocabulary
from tenuto.errors import ModelFileError, TenutoError, UnsupportedModelError
from tenuto.events import Progress, Report, ignore
from tenuto.header import Header


@dataclass(frozen=True, slots=True)
class Placement:
    instruction_set: str | None = None  # of our kernels; None for llama.cpp's own
    mapped: bool = False  # the weights stay in a read-only mapping of the file, as they are

    @property
    def build(self) -> str:
        """What of it decides the bits in a KV cell."""
        return f"{self.instruction_set or 'stock'}{', mapped' * self.mapped}"


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Weights:
    """Owns a `llama_model`. Every native call on it that allocates or computes goes in `scope`."""

    def __init__(self, header: Header, placement: Placement, report: Report = ignore) -> None:
        self.header = header
        self.accelerator = None
        if placement.instruction_set:
            if problem := kernels.attach():
                raise UnsupportedModelError(f"Tenuto's kernels cannot be used: {problem}.")
            self.accelerator = _native.Accelerator(placement.instruction_set)
        self.scope: AbstractContextManager[None] = self.accelerator or nullcontext()
        self.pointer = self._load(placement, report)
        vocabulary = llama_cpp.llama_model_get_vocab(self.pointer)
        assert vocabulary
        self.vocabulary = Vocabulary(vocabulary)
        hybrid = llama_cpp.llama_model_is_hybrid(self.pointer)
        self.is_recurrent: bool = hybrid or llama_cpp.llama_model_is_recurrent(self.pointer)
        self.window: int = llama_cpp.llama_model_n_swa(self.pointer)
        # How far back a slot is sure to have cells, if not all the way.
        self.remembered_tokens = (
            1 if self.is_recurrent else (self.window - 1 if self.window else None)
        )

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)

    def _load(self, placement: Placement, report: Report) -> llama_cpp.llama_model_p:
        params = llama_cpp.llama_model_default_params()
        no_devices = (ctypes.c_void_p * 1)()
        params.devices, params.n_gpu_layers = ctypes.addressof(no_devices), 0
        params.use_extra_bufts = not (placement.instruction_set or placement.mapped)
        if placement.instruction_set and not placement.mapped:
            # Kept in a variable, so that it lives until the load is over.
            overrides = self._overrides(placement.instruction_set)
            params.tensor_buft_overrides = ctypes.addressof(overrides)
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapping would be a second copy

        with _LoadProgress(self.header.size_bytes, report) as progress:
            params.progress_callback = llama_cpp.llama_progress_callback(progress)
            with self.scope, library.logged_errors() as errors:
                path = os.fsencode(self.header.paths[0])
                pointer = llama_cpp.llama_model_load_from_file(path, params)
        if not pointer:
            raise self._load_error(errors[0] if errors else "no reason given")
        return llama_cpp.llama_model_p(pointer)

    def _overrides(self, instruction_set: str) -> "ctypes.Array[_Override]":
        """libllama compiles each pattern anew for each tensor, so there is one, and it is short."""
        packed = {tensor.name for tensor in kernels.packable(self.header, instruction_set)}
        if not packed:
            return (_Override * 1)()
        kinds = {re.sub(r"\d+", r"\\d+", name) for name in packed}
        general = re.compile("|".join(sorted(kinds)))
        others = [t.name for t in self.header.tensors if t.name not in packed]
        exceptions = "".join(f"(?!{name}$)" for name in others if general.fullmatch(name))
        pattern = f"^{exceptions}({general.pattern})$"
        return (_Override * 2)(_Override(pattern.encode(), _native.packed_buffer_type()))

    def _load_error(self, logged: str) -> TenutoError:
        path, reason = self.header.paths[0], logged.rpartition("error loading model: ")[2]
        if "unknown model architecture" in reason or "unsupported model architecture" in reason:
            return UnsupportedModelError(
                f"{path} has the architecture {self.header.architecture!r}, which this version of "
                "Tenuto cannot run. Choose another model, or look for a newer Tenuto."
            )
        return ModelFileError(
            f"Cannot load {path}: {reason}. Get the file again, or another build."
        )


class _LoadProgress:
    """libllama's callback. An exception cannot cross C, so Ctrl-C is kept and raised afterwards."""

    def __init__(self, total_bytes: int, report: Report) -> None:
        self._total_bytes, self._report = total_bytes, report
        self._interruption: BaseException | None = None

    def __enter__(self) -> "_LoadProgress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._interruption:
            raise self._interruption

    def __call__(self, fraction: float, _: object) -> bool:
        try:
            done_bytes = round(fraction * self._total_bytes)
            self._report(Progress("Loading the model", done_bytes, self._total_bytes))
        except BaseException as interruption:
            self._interruption = interruption
        return self._interruption is None
