"""Choosing among the GGUF builds of one model, by their file names."""

import re
from collections.abc import Iterable
from pathlib import Path

from tenuto.core.errors import TenutoError
from tenuto.formats.header import read_header, shard_names

# What is chosen when no quantization is named, best first.
PREFERENCE = (
    "Q4_K_M", "Q4_K_S", "Q4_K", "Q4_0", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "Q4_1", "Q5_1",
    "IQ4_NL", "IQ4_XS", "MXFP4", "Q3_K_L", "Q3_K_M", "Q3_K_S", "F16", "BF16", "Q2_K", "F32",
)  # fmt: skip

_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?F16|F32|MXFP4|NVFP4|F8_E4M3)(?![A-Z0-9])"
)
_COMPANION = re.compile(
    r"mmproj|(?:^|/)(?:(?:mtp|eagle3|dflash|dspark)-|imatrix)|imatrix\.gguf$", re.IGNORECASE
)
_HEAD = re.compile(r"(?:^|/)mtp-|-assistant", re.IGNORECASE)


def quantization_in(text: str) -> str | None:
    """The quantization that a text names: `Q4_K_M` for `llama-2-7b.q4_k_m.gguf`."""
    found = _QUANTIZATION.findall(re.sub(r"FP(16|32)", r"F\1", text.upper()))
    return found[-1] if found else None


def names_quantization(text: str, quant: str) -> bool:
    return quantization_in(text) == (quantization_in(quant) or quant)


def has_quantization(path: Path, quant: str) -> bool:
    """Whether a GGUF has it. The file's name comes first, since a header cannot say Q4_K_XL."""
    named = quantization_in(path.name)
    try:
        return names_quantization(named or read_header(path).quantization, quant)
    except TenutoError:
        return False


def builds(paths: Iterable[str]) -> list[str]:
    """The first file of each model among `paths`, without those named like its companions."""
    return [path for path in candidates(paths, None) if not _COMPANION.search(path)]


def candidates(paths: Iterable[str], wanted: str | None) -> list[str]:
    """The files that `wanted` names, by quantization or by file, or else all. The best is first.

    Those named like a draft head or a projector are last. A header has the last word on that.
    """
    firsts = {shard_names(path)[0] for path in paths if path.lower().endswith(".gguf")}
    spelling = (wanted or "").lower()
    if spelling.endswith(".gguf"):
        name = shard_names(spelling)[0]
        firsts = {path for path in firsts if f"/{path.lower()}".endswith(f"/{name}")}
    elif wanted is not None:
        firsts = {path for path in firsts if names_quantization(path, wanted)}

    def order(path: str) -> tuple[object, ...]:
        is_spelled_alike = spelling in path.lower()  # UD-Q4_K_M
        return bool(_COMPANION.search(path)), not is_spelled_alike, rank(path), len(path), path

    return sorted(firsts, key=order)


def choose(paths: Iterable[str], wanted: str | None) -> str | None:
    """The first of the `candidates`, going by names alone."""
    return next(iter(candidates(builds(paths), wanted)), None)


def projectors(paths: Iterable[str]) -> list[str]:
    """Those named like one, the best first: Q8_0 is the quickest that loses nothing to speak of."""

    def order(path: str) -> tuple[int, str]:
        best = ("Q8_0", "F16", "BF16", None, "F32", named := quantization_in(path))
        return best.index(named), path

    return sorted(
        (p for p in paths if "mmproj" in p.lower() and p[-5:].lower() == ".gguf"), key=order
    )


def heads(paths: Iterable[str]) -> list[str]:
    """Those named like a draft head, the best first."""
    return [path for path in candidates(paths, None) if _HEAD.search(path)]


def family(name: str) -> str:
    """What the names of one model's builds and projectors have in common."""
    stem = re.sub(
        r"(-\d{5}-OF-\d{5})?\.GGUF$|MMPROJ|MODEL|\bUD\b|FP(?=16|32)\d\d", "", name.upper()
    )
    return re.sub(r"[\W_]", "", _QUANTIZATION.sub("", stem))


def label(path: str) -> str:
    """What a user writes after `org/repo:` to get this build."""
    return quantization_in(path) or path.rpartition("/")[2]


def rank(text: str) -> int:
    """The place in `PREFERENCE` of the quantization that `text` mentions."""
    quantization = quantization_in(text)
    return PREFERENCE.index(quantization) if quantization in PREFERENCE else len(PREFERENCE)
