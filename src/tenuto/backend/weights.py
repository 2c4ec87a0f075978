"""A model's weights, loaded by libllama into the memory that the chosen kernels want."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import llama_cpp

from tenuto import _native
from tenuto.backend import devices, kernels, library
from tenuto.backend.model_file import load_model
from tenuto.backend.overrides import overrides
from tenuto.backend.unsupported import unknown_architecture
from tenuto.backend.vocabulary import LlamaVocabulary
from tenuto.backend.weights_files import WeightsFiles
from tenuto.core import forks
from tenuto.core.errors import (
    EngineError,
    MemoryLimitError,
    ModelFileError,
    TenutoError,
    UnsupportedModelError,
)
from tenuto.core.events import Progress, Report, ignore
from tenuto.formats.header import Header, TensorInfo
from tenuto.hardware import heap
from tenuto.hardware.numa import Node
from tenuto.memory.placement import Layout, Placement
from tenuto.memory.sizes import without_experts

_cpu_buffer_type = library.function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)
forks.in_child(partial(forks.unlock_cached_properties, LlamaVocabulary))


class Weights:
    """Owns a `llama_model`. Every native call on it that allocates or computes goes in `scope`."""

    def __init__(
        self,
        header: Header,
        placement: Placement,
        report: Report = ignore,
        nodes: Sequence[Node] = (),
        accelerator: _native.Accelerator | None = None,
    ) -> None:
        """On our kernels, each of several NUMA `nodes` holds and computes a share of the rows."""
        self.header, self._placement = header, placement
        self._mapped = WeightsFiles(header.paths) if placement.reads_file else None
        self.accelerator = accelerator
        if placement.instruction_set and not accelerator:
            if problem := kernels.attach():
                raise UnsupportedModelError(f"Tenuto's kernels cannot be used: {problem}.")
            cpus = {node.number: sorted(node.cpus) for node in nodes}
            self.accelerator = _native.Accelerator(
                placement.instruction_set, placement.mapped, cpus
            )
        self.scope: AbstractContextManager[None] = self.accelerator or nullcontext()
        self.on_devices = placement.layout is not None
        self._handles, self._relays = devices.connect(placement.layer_counts)
        self.pointer = self._load(placement, report)
        for relay in self._relays:
            relay.users.add(self)
        vocabulary = llama_cpp.llama_model_get_vocab(self.pointer)
        assert vocabulary
        self.vocabulary = LlamaVocabulary(vocabulary, header.metadata)
        hybrid = llama_cpp.llama_model_is_hybrid(self.pointer)
        self.is_recurrent: bool = hybrid or llama_cpp.llama_model_is_recurrent(self.pointer)
        self.window: int = llama_cpp.llama_model_n_swa(self.pointer)
        # How far back a slot is sure to have cells, if not all the way.
        self.remembered_tokens = (
            1 if self.is_recurrent else (self.window - 1 if self.window else None)
        )

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)
        heap.trim()
        self._mapped = None
        for relay in self._relays:
            relay.users.discard(self)

    def beside(self, head: Header) -> "Weights":
        """The weights of a head's own file. They share the threads and the packing of these."""
        placement = replace(self._placement, with_head=True, widens=False)
        return Weights(head, placement, accelerator=self.accelerator)

    @property
    def failure(self) -> str:
        """Why the model can no longer compute, or "". What it has answered since is worthless."""
        if (mapped := self._mapped) and (failure := mapped.failure):
            return failure
        return next((relay.failure for relay in self._relays if relay.failure), "")

    def check(self) -> None:
        if failure := self.failure:
            raise EngineError(failure)

    def wait_for_workers(self) -> None:
        for handle in self._handles if self._relays else ():
            devices.wait_for(handle)

    def _load(self, placement: Placement, report: Report) -> llama_cpp.llama_model_p:
        # These arrays are kept in variables, so that they live until the load is over.
        counts = placement.layer_counts.values()
        handles = (ctypes.c_void_p * (len(counts) + 1))(*self._handles)
        shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*counts)
        packed = self._packed(placement)
        borrowed = self._borrowed(placement, packed)
        exceptions = overrides(
            (packed, _native.packed_buffer_type()),
            (list(borrowed), _native.borrowed_buffer_type()),
            (self._experts_left_behind(placement.layout), _cpu_buffer_type()),
        )
        params = llama_cpp.llama_model_default_params()
        params.devices, params.n_gpu_layers = ctypes.addressof(handles), sum(counts)
        params.tensor_split, params.tensor_buft_overrides = shares, ctypes.addressof(exceptions)
        params.use_extra_bufts = not (placement.instruction_set or placement.mapped)
        params.load_mtp = placement.with_head
        params.no_host = True  # pinned memory only serves copies to a GPU, and we make none
        if not placement.reads_file:
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # a mapping would be a second copy

        with _LoadProgress(self.header.size_bytes, report) as progress:
            params.progress_callback = llama_cpp.llama_progress_callback(progress)
            with self.scope, library.logged_errors() as errors:
                pointer = load_model(self.header, params, borrowed)
        if pointer and self.failure:
            llama_cpp.llama_model_free(pointer)
        self.check()
        if not pointer:
            raise self._load_error(errors)
        return llama_cpp.llama_model_p(pointer)

    def _packed(self, placement: Placement) -> list[str]:
        if not (placement.instruction_set and placement.packs):
            return []
        layout = placement.layout
        header = layout.left_on_cpu(self.header) if layout else self.header
        header = without_experts(header) if placement.mapped else header
        packed = kernels.packable(header, placement.instruction_set, widen=placement.widens)
        return [tensor.name for tensor in packed if _may_have_rule(tensor, layout)]

    def _borrowed(self, placement: Placement, packed: list[str]) -> dict[str, int]:
        """libllama cannot map a repaired file, so we do. These are its tensors' addresses."""
        if not (self._mapped and placement.mapped and self.header.is_repaired) or kernels.attach():
            return {}
        layout, start, taken = placement.layout, self._mapped.map(), set(packed)
        on_cpu = layout.left_on_cpu(self.header) if layout else self.header
        return {
            tensor.name: start + tensor.offset_bytes
            for tensor in on_cpu.tensors
            if tensor.name not in taken
            and tensor.size_bytes >= 8
            and _may_have_rule(tensor, layout)
        }

    def _experts_left_behind(self, layout: Layout | None) -> list[str]:
        names = [t.name for t in layout.left_on_cpu(self.header).tensors] if layout else []
        return [name for name in names if "exps" in name]

    def _load_error(self, errors: list[str]) -> TenutoError:
        path, first = self.header.paths[0], errors[0] if errors else "no reason given"
        reason = first.rpartition("error loading model: ")[2]
        refusals = [error.rpartition(": ")[2] for error in errors if "unable to allocate" in error]
        if self.on_devices and refusals:
            return MemoryLimitError(
                f"There is no room for {path} where it was to go ({refusals[0]}). Close other "
                "programs that use the device, or choose fewer --gpu-layers."
            )
        if any(map(library.lacks_memory, errors)):
            return MemoryLimitError(
                f"Memory ran out while {path} was loaded. Close other programs, or set a lower "
                "--memory-limit, so that the weights are read from the file as needed."
            )
        if unknown := unknown_architecture(self.header, path, reason):
            return unknown
        return ModelFileError(
            f"Cannot load {path}: {reason}. It was probably made for another program, or another "
            "version of llama.cpp. Choose another build of the model."
        )


def _may_have_rule(tensor: TensorInfo, layout: Layout | None) -> bool:
    """Where the embeddings are the output too, a rule for them would keep that on the CPU."""
    return not (layout and tensor.name == "token_embd.weight")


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
