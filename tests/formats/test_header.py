import os
import struct

import gguf
import pytest

from support.ggufs import gguf_bytes, write_gguf
from tenuto.core.errors import ModelFileError
from tenuto.formats.header import FILE_TYPES, TENSOR_TYPES, TensorInfo, read_header

VALID = gguf_bytes(metadata={"tokenizer.ggml.tokens": ["a", "bc"], "llama.heads": [1, 2]})


def string(text):
    return struct.pack("<Q", len(text)) + text


def raw_gguf(*keys, tensors=(), version=3):
    architecture = string(b"general.architecture") + struct.pack("<I", 8) + string(b"llama")
    counts = struct.pack("<IQQ", version, len(tensors), len(keys) + 1)
    return b"".join([b"GGUF", counts, architecture, *keys, *tensors, bytes(256)])


def tensor(row=32, kind=0, offset=0):
    return string(b"t") + struct.pack("<IQIQ", 1, row, kind, offset)


def test_reads_what_the_gguf_package_writes(tmp_path):
    metadata = {"llama.heads": [3, 4], "words": ["a", "é"], "scores": [0.5] * 2000, "flag": True}
    [path] = write_gguf(tmp_path / "m.gguf", "Q4_K_M", metadata=metadata)
    header = read_header(path)
    assert (header.architecture, header.quantization) == ("llama", "Q4_K_M")
    assert (header.get("heads"), header.get("absent", 7)) == ((3, 4), 7)
    assert [header.metadata[key] for key in ("words", "scores", "flag")] == [2, 2000, True]
    assert header.tensors[1] == TensorInfo("blk.1.weight", (32, 2), 0, 256)
    assert (header.parameters, header.size_bytes, header.paths) == (128, 512, (path,))


def test_version_2_without_a_file_type_is_named_after_its_tensors(tmp_path):
    (tmp_path / "m.gguf").write_bytes(raw_gguf(tensors=[tensor(kind=2)], version=2))
    assert read_header(tmp_path / "m.gguf").quantization == "Q4_0"


def test_type_tables_match_the_pinned_ggml():
    import ctypes

    import llama_cpp.llama_cpp as binding

    ggml = binding._lib
    ggml.ggml_type_name.restype = ctypes.c_char_p
    for type_id in range(max(TENSOR_TYPES) + 1):
        weights, size = ggml.ggml_blck_size(type_id), ggml.ggml_type_size(type_id)
        name = ggml.ggml_type_name(type_id).decode().upper()
        assert TENSOR_TYPES.get(type_id) == ((name, weights, size) if weights else None)
    for known in set(gguf.LlamaFileType) - {gguf.LlamaFileType.GUESSED}:
        assert known.name.partition("_")[2] == FILE_TYPES[known.value]


def test_any_shard_leads_to_the_whole_model(tmp_path):
    paths = write_gguf(tmp_path / "m.gguf", shards=3)
    header = read_header(paths[1])
    assert header == read_header(paths[0])
    assert (header.paths, len(header.tensors)) == (tuple(paths), 6)


def test_shards_must_be_all_there_and_in_order(tmp_path):
    first, second, third = write_gguf(tmp_path / "m.gguf", shards=3)
    third.replace(second)
    with pytest.raises(ModelFileError, match="is not shard 2"):
        read_header(first)
    second.unlink()
    with pytest.raises(ModelFileError, match=r"Shard 2 of 3 is missing: .*m-00002-of-00003"):
        read_header(first)
    with pytest.raises(ModelFileError, match="one of 3 shards"):
        read_header(first.rename(tmp_path / "renamed.gguf"))


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "old GGML format": b"tjgg" + bytes(40),
    "safetensors file": struct.pack("<Q", 64) + b'{"weight":',
    "not a GGUF file": b"PK\x03\x04",
    "version 1": raw_gguf(version=1),
    "big-endian": raw_gguf(version=3 << 24),
    "is cut off: 1 B of": VALID[:-1],
    "runs past the end": raw_gguf(struct.pack("<Q", 2**60)),
    "cut off or corrupt": raw_gguf(string(b"k") + struct.pack("<IIQQQ", 9, 8, 2, 2**64 - 1, 0)),
    "header runs past": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60),
    "alignment is 0": raw_gguf(string(b"general.alignment") + struct.pack("<II", 4, 0)),
    "unknown type 99": raw_gguf(string(b"k") + struct.pack("<I", 99)),
    "weights of type 31": raw_gguf(tensors=[tensor(kind=31)]),
    "impossible shape": raw_gguf(tensors=[tensor(row=33, kind=2)]),
    "misplaced": raw_gguf(tensors=[tensor(offset=32)]),
    "names no architecture": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_told_for_what_it_is(tmp_path, cause):
    (tmp_path / "m.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(ModelFileError, match=cause):
        read_header(tmp_path / "m.gguf")


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent"):
        with pytest.raises(ModelFileError, match=r"not a file|No such file"):
            read_header(path)


def test_a_vast_list_is_not_walked_through(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(raw_gguf(string(b"k") + struct.pack("<IIQ", 9, 8, 2**24 + 1)))
    os.truncate(path, 2**28)
    with pytest.raises(ModelFileError, match="a list of 16777217 strings"):
        read_header(path)


def test_a_file_cut_off_anywhere_is_refused(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(VALID)
    for size in reversed(range(len(VALID))):
        os.truncate(path, size)
        with pytest.raises(ModelFileError):
            read_header(path)
