"""Which drafters a generation has. A new kind is added here."""

from tenuto.decoding.drafters.drafter import Drafter
from tenuto.decoding.drafters.earlier import Earlier
from tenuto.decoding.drafters.forced import Forced
from tenuto.decoding.drafters.head import OwnHead
from tenuto.decoding.drafters.lookup import Lookup
from tenuto.decoding.drafters.other_tokenizer import OtherTokenizer
from tenuto.decoding.drafters.resumed import Resumed
from tenuto.decoding.drafters.runners_up import RunnersUp
from tenuto.decoding.drafters.small_model import SmallModel
from tenuto.decoding.model import DecodingModel


def drafters_for(writer: DecodingModel, small: DecodingModel | None) -> list[Drafter]:
    """Those that cost nothing come first, so that the others know what they must beat."""
    earlier = Earlier(writer.earlier, writer.adapter and writer.adapter.sha256)
    drafters = [Forced(writer), Lookup(), Resumed(writer.vocabulary), earlier, RunnersUp()]
    if writer.head:
        drafters.append(OwnHead(writer, writer.head))
    if small:
        kind = SmallModel if small.fingerprint == writer.fingerprint else OtherTokenizer
        drafters.append(kind(writer, small))
    return drafters
