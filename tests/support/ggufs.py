"""GGUF files that are valid as files, and far too small to be models."""

import tempfile
from pathlib import Path

import gguf
import numpy as np


def write_gguf(path, quant="Q8_0", *, shards=1, rows=2, seed=0, metadata=None):
    """Two tensors in each shard. Returns the paths of the shards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = dict(metadata or {})
    architecture = metadata.pop("general.architecture", "llama")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=2 if shards > 1 else 0)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quant}"])
    writer.add_context_length(2048)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    random = np.random.default_rng(seed)
    for index in range(2 * shards):
        writer.add_tensor(f"blk.{index}.weight", random.random((rows, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def gguf_files(name, quant="Q8_0", **options):
    """The content of each shard, by its file name."""
    with tempfile.TemporaryDirectory() as folder:
        paths = write_gguf(Path(folder, name), quant, **options)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def gguf_bytes(quant="Q8_0", **options):
    return gguf_files("model.gguf", quant, **options)["model.gguf"]


def copy_with(path, target, keeps):
    """A copy with the tensors whose names `keeps` accepts."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.get_field("general.architecture").contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in filter(lambda tensor: keeps(tensor.name), reader.tensors):
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
