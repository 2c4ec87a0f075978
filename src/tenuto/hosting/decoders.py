"""From a generation's settings to its decoder, for one model. `teams.decoders` extends this."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tenuto.core.errors import StorageError
from tenuto.core.model import Tiles
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.decoding.decoder import Decoder
from tenuto.decoding.model import DecodingModel
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.speculative import SpeculativeDecoder
from tenuto.engine.saving.origin import Origin
from tenuto.hosting.adapters import adapter_of
from tenuto.hosting.host import Host
from tenuto.hosting.images import PromptImages
from tenuto.memory.encoder import projector_file
from tenuto.store.entry import ModelEntry
from tenuto.text.prompt import Prompt


class DecoderBuilder:
    """A generation can outlive its host, so the methods that end in `_on` are told the host."""

    def __init__(
        self, host: Host, entry: ModelEntry, settings: Settings, context: int, lead: str = ""
    ) -> None:
        """`lead` is the main model's name in the answer's segments: "" unless it has partners."""
        self._host, self._settings, self._context, self._lead = host, settings, context, lead
        self._entry, self._adapter = entry, adapter_of(entry, host.header)
        self._projector = projector_file(entry.projector, host.header)
        self.images: PromptImages | None = None  # if the prompt was made just now

    def own_prompts(
        self, prompt: Prompt, shape: Shape
    ) -> tuple[dict[str, tuple[int, ...]], list[str]]:
        """Those of other models than the main one, by name, and notices about them."""
        return {}, []

    def notices(self) -> Iterator[str]:
        if self._settings.preview and not self._previews():
            yield (
                "There will be little or no preview, since no smaller model writes ahead. "
                "Name one as draft."
            )

    def decoder_on(self, sequence: Sequence, host: Host) -> Decoder:
        """Ready for its first round."""
        with host.borrow():
            main = replace(host.main.decoding, name=self._lead, own_context=self._context)
            tiles = self._tiles_on(sequence, host)
            decoder = self._solo(replace(main, adapter=self._adapter, tiles=tiles))
            decoder.prepare(sequence)
        return decoder

    def origin_on(self, host: Host) -> Origin:
        origin = replace(host.origin(), projector_path=str(self._entry.projector or ""))
        if not (adapter := self._adapter):
            return origin
        name, path = self._entry.name, str(adapter.path)
        return replace(origin, name=name, adapter_path=path, adapter_sha256=adapter.sha256)

    def check(self, sequence: Sequence) -> None:
        """A restored generation's tokens must be those of the models that now have its names."""
        sizes = self._vocabulary_sizes()
        written = [(segment.model, segment.tokens) for segment in sequence.segments]
        numbers = (None, *range(len(self._settings.specialists)))
        if not all(segment.specialist in numbers for segment in sequence.segments) or not all(
            name in sizes and all(0 <= token < sizes[name] for token in tokens)
            for name, tokens in (*sequence.prompts.items(), *written)
        ):
            raise StorageError(
                "This generation has token ids that its models do not. "
                "Restore it with the models that made it."
            )

    def _tiles_on(self, sequence: Sequence, host: Host) -> Tiles | None:
        if min(sequence.prompt) >= 0:
            return None
        if not self._projector:
            raise StorageError(
                "This generation has images, and its model no projector. "
                "Restore it with the model that made it."
            )
        images = self.images if host is self._host else None
        return (images or PromptImages(partial(host.image_encoder, self._projector))).within(
            sequence
        )

    def _solo(self, writer: DecodingModel, drafter: DecodingModel | None = None) -> PlainDecoder:
        """The decoder of one writer. With draft="auto" it guesses only where that can change
        nothing."""
        mode = self._settings.draft
        if mode == "off" or (mode == "auto" and not writer.exact):
            return PlainDecoder(writer)
        if mode == "ngram":
            return SpeculativeDecoder(writer)
        head = writer.open_head() if writer.open_head else None
        return SpeculativeDecoder(replace(writer, head=head), drafter)

    def _vocabulary_sizes(self) -> Mapping[str, int]:
        return {self._lead: self._host.vocabulary.size}

    def _previews(self) -> bool:
        return False
