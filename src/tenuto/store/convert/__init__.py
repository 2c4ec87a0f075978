"""Turns a safetensors checkpoint into a quantized GGUF. Only data is read, never a model's code.

The whole file is planned and checked before its first byte is written:

    config, rope   config.json, validated
    families/      which weights and settings each family of models has
    methods        which tensors make up a weight that is quantized already
    vocabulary     the tokenizer, special tokens and chat template
    mixes          which type each tensor gets
    selection      which rows of which weight make each tensor
    conversion     all of that as metadata and a list of tensors
    bert           the same, for an embedding model or a reranker
    projector      the same, for an image encoder
    adapter        the same, for a LoRA adapter
    writer         streams a plan to disk, resumably
"""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tenuto.core.events import Notice, Report
from tenuto.store.convert.architectures import check_bert, find_architecture, is_bert
from tenuto.store.convert.checkpoint import POOLING, PREPROCESSOR, SIDE_FILES, SafetensorsCheckpoint
from tenuto.store.convert.methods import PrequantizedError
from tenuto.store.convert.mixes import parse_quantization
from tenuto.store.weights import PROJECTOR_FILE_NAME

__all__ = ["SIDE_FILES", "PrequantizedError", "check_config", "convert", "parse_quantization"]


def check_config(config: Mapping[str, Any], files: Container[str] = ()) -> None:
    """Raises UnsupportedModelError if a checkpoint with this config.json cannot be converted."""
    if is_bert(config):
        check_bert(config, has_pooling=POOLING in files)
    else:
        find_architecture(config)


def convert(folder: Path, target: Path, quant: str | None, report: Report) -> None:
    """Writes `target` whole or not at all, going on from where an earlier call was stopped.

    Work in progress lies beside `target`, in files whose names start with its name. The caller
    makes sure that nobody else is converting to the same target.
    """
    # These load libllama, which a caller who only checks a name or a config should not wait for.
    from tenuto.store.convert.bert import make_bert_plan
    from tenuto.store.convert.conversion import make_plan
    from tenuto.store.convert.projector import plan_projector
    from tenuto.store.convert.writer import write

    quantization = None if quant is None else parse_quantization(quant)
    checkpoint = SafetensorsCheckpoint(folder)
    config = checkpoint.read_json("config.json")
    make = make_bert_plan if is_bert(config) else make_plan
    plan = make(checkpoint, quantization)
    if count := sum(tensor.is_rounded_again for tensor in plan.tensors):
        cause = "Without --quant, more may be kept" if quant else "No GGUF type holds their values"
        report(
            Notice(
                f"{count} weights that are quantized already are rounded a second time, to "
                f"{plan.mix.name}. {cause}."
            )
        )
    options = checkpoint.read_json(PREPROCESSOR)
    if projector := plan_projector(config, options, checkpoint.tensors(), quantization):
        write(replace(projector, shards=plan.shards), target.with_name(PROJECTOR_FILE_NAME), report)
    write(plan, target, report)
