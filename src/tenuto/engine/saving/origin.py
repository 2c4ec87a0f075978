"""Which weights a generation came from, and how they were run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tenuto.core.errors import ModelFileError
from tenuto.core.options import CacheType, Kernels


@dataclass(frozen=True, slots=True)
class Origin:
    name: str
    path: str
    sha256: str  # of the GGUF; of shards, one after the other
    context: int
    kernels: Kernels  # "auto", in older files, was always ours
    cache_type: CacheType
    build: str  # all else that decides the bits in a KV cell
    partners: Mapping[str, str] = field(default_factory=dict)  # SHA-256s, of all but drafters
    adapter_path: str = ""
    adapter_sha256: str = ""
    projector_path: str = ""

    def check_weights(self, now: "Origin") -> None:
        """Raises unless the generation would go on with the weights that began it."""
        if self.sha256 != now.sha256:
            raise _other_weights(self.name, self.sha256, now.path)
        if self.adapter_sha256 != now.adapter_sha256:
            which = "another adapter" if self.adapter_sha256 else "no adapter"
            raise ModelFileError(
                f"This generation was made with {which}. Restore it with {self.name} as it was."
            )
        for reference, sha256 in self.partners.items():
            if sha256 != now.partners.get(reference):
                raise _other_weights("a partner", sha256, reference)

    def computes_like(self, other: "Origin") -> bool:
        return (self.build, self.cache_type) == (other.build, other.cache_type)


def _other_weights(name: str, sha256: str, place: str) -> ModelFileError:
    return ModelFileError(
        f"This generation was made with other weights ({name}, SHA-256 {sha256:.12}) than those "
        f"in {place}. Restore it with that model."
    )
