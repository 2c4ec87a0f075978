"""A model's image encoder, through llama.cpp's mtmd. It knows each family's way to cut a picture
into tiles, and the tokens that go around those."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int, c_size_t, c_uint32, c_void_p
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from tenuto import __version__, _native
from tenuto.backend import child, devices, kernels, library
from tenuto.backend.model_file import load_model
from tenuto.core.errors import EngineError, ModelFileError, UnsupportedModelError
from tenuto.core.events import Report
from tenuto.core.images import Size
from tenuto.core.memo import remembered
from tenuto.core.model import Tile
from tenuto.formats.header import Header, read_header

_MODULE = "tenuto.backend.projector"
_BREAK_SECONDS = 0.005


class Chunk(NamedTuple):
    """A part of an image's place in a prompt: some text, or else a tile."""

    tokens: tuple[int, ...] = ()
    length: int = 0  # of the tile
    causal: bool = True


class _DecoderPlace(ctypes.Structure):
    _fields_ = tuple((name, c_uint32) for name in ("t", "x", "y", "z"))


class Picture:
    """Pixels that have been cut into chunks. Without pixels, only the chunks' sizes are known."""

    def __init__(self, context: int, size: Size, pixels: bytes | None) -> None:
        mtmd = _binding()
        self._pointer = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self._pointer).atexit = False
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmap = c_void_p(
            _function("bitmap_init", c_void_p, c_uint32, c_uint32, c_char_p)(*size, pixels)
        )
        tokenize = _function("tokenize", c_int, *[c_void_p] * 4, c_size_t)
        with library.logged_errors() as errors:
            status = tokenize(context, self._pointer, byref(text), byref(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise UnsupportedModelError(
                f"This model cannot read an image of {size[0]} by {size[1]} pixels: "
                f"{' '.join(errors) or status}. Crop or scale it."
            )
        count = mtmd.mtmd_input_chunks_size(self._pointer)
        self.handles = [mtmd.mtmd_input_chunks_get(self._pointer, n) for n in range(count)]
        self.chunks = tuple(_describe(context, handle) for handle in self.handles)


class Projector:
    """`picture` is for any thread, and `encode` for one at a time."""

    def __init__(
        self, path: Path, model: llama_cpp.llama_model_p, threads: int, instruction_set: str | None
    ) -> None:
        mtmd, self._breaks = _binding(), _native.Breaks()
        self._scope: AbstractContextManager[None] = (
            _native.Accelerator(instruction_set) if instruction_set else nullcontext()
        )
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = params.print_timings = params.warmup = False
        params.n_threads, params.flash_attn_type = threads, 1
        params.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(self._breaks.callback)
        params.cb_eval_user_data = self._breaks.address
        header = read_header(path)
        with ExitStack() as unpacked, self._scope, library.logged_errors() as errors:
            if header.encoder_bytes:  # mtmd opens only a file of its own
                from tenuto.formats.ollama_projectors import write_projector

                path = Path(unpacked.enter_context(TemporaryDirectory()), "projector.gguf")
                header = write_projector(header.paths[0], path)
            self._context = mtmd.mtmd_init_from_file(os.fsencode(path), model, params)
        if not (self._context and mtmd.mtmd_support_vision(self._context)):
            self.close()
            reason = errors[0].partition("error: ")[2] or errors[0] if errors else "it cannot see"
            raise ModelFileError(
                f"Cannot load this model's projector: {' '.join(reason.split()):.300}. "
                "Use the mmproj file that was published with the model."
            )
        self._layers = max(1, int(header.get("vision.block_count", 1)))
        self._width = library.function("llama_model_n_embd_inp", c_int, c_void_p)(model)

    def close(self) -> None:
        _binding().mtmd_free(self._context)

    def picture(self, size: Size, pixels: bytes | None = None) -> Picture:
        return Picture(self._context, size, pixels)

    def encode(self, picture: Picture, index: int, pause: Callable[[float], None]) -> Tile:
        """Calls `pause` now and then with the share that is done, and ends if that raises."""
        mtmd, handle, chunk = _binding(), picture.handles[index], picture.chunks[index]
        breaks = self._breaks
        breaks.begin(lambda: pause(breaks.attentions / (self._layers + 1)), _BREAK_SECONDS)
        try:
            with self._scope, library.logged_errors() as errors:
                status = mtmd.mtmd_encode_chunk(self._context, handle)
        finally:
            breaks.end()
        if status:
            raise EngineError(f"llama.cpp could not encode an image: {' '.join(errors) or status}.")
        output = _function("get_output_embd", POINTER(c_float), c_void_p)(self._context)
        vectors = np.ctypeslib.as_array(output, (chunk.length, self._width)).copy()
        if not np.isfinite(vectors).all():
            raise ModelFileError("This model's projector computes NaN. Get the model again.")
        places, later = (_places(handle, chunk.length, start) for start in (0, 1))
        positions = mtmd.mtmd_input_chunk_get_n_pos(handle)
        return Tile(vectors, places, later - places, positions, chunk.causal)


def try_in_child(projector: Header, model: Header, ours: str | None, report: Report) -> None:
    """Raises if it cannot be run. That it can is remembered."""
    _binding()
    files = [path.stat() for path in (*projector.paths, *model.paths)] + library.code_files()
    request = {"model": str(model.paths[0]), "instruction_set": ours}
    trial = partial(child.run_trial, _MODULE, projector, request, report)
    remembered([_MODULE, __version__, ours], files, trial)


@cache
def _binding() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (OSError, RuntimeError) as error:
        raise UnsupportedModelError(
            "This llama-cpp-python was built without image support. Build it again: "
            + devices.build_command("-DLLAVA_BUILD=ON")
        ) from error
    mtmd_cpp.mtmd_log_set(library.RECEIVER, None)
    return mtmd_cpp


@cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    """For those that the binding lacks, or declares with types that would need copies."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"mtmd_{name}", _binding()._libmtmd))


def _describe(context: int, handle: int) -> Chunk:
    mtmd, count = _binding(), c_size_t()
    if mtmd.mtmd_input_chunk_get_type(handle) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
        tokens = mtmd.mtmd_input_chunk_get_tokens_text(handle, byref(count))
        return Chunk(tuple(token for token in tokens[: count.value] if token >= 0))
    sees_ahead = _function("decode_use_non_causal", c_bool, c_void_p, c_void_p)(context, handle)
    return Chunk((), mtmd.mtmd_input_chunk_get_n_tokens(handle), not sees_ahead)


def _places(handle: int, length: int, start: int) -> Any:
    image = _binding().mtmd_input_chunk_get_tokens_image(handle)
    place = _function("image_tokens_get_decoder_pos", _DecoderPlace, c_void_p, c_int, c_size_t)
    found = (place(image, start, row) for row in range(length))
    return np.array([(one.t, one.y, one.x, one.z) for one in found], np.int32)


def _trial(path: str, model: str, instruction_set: str | None) -> Iterator[bool]:
    """A file that does not fit mtmd fails while its graph is built, so one layer is enough."""

    def stop(share: float) -> None:
        if share:
            raise InterruptedError

    params = llama_cpp.llama_model_default_params()
    params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    ours = instruction_set if instruction_set and not kernels.attach() else None
    projector = Projector(Path(path), load_model(read_header(Path(model)), params), 1, ours)
    picture = projector.picture((96, 64), bytes(96 * 64 * 3))
    first_tile = next(index for index, chunk in enumerate(picture.chunks) if chunk.length)
    with suppress(InterruptedError):
        projector.encode(picture, first_tile, stop)
    yield True


if __name__ == "__main__":
    child.serve(_trial)
