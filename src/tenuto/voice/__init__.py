"""Speech: the model and a synthesizer take turns on the same cores. Needs the extra `voice`."""

from tenuto.voice.output import loudspeaker, wav_file
from tenuto.voice.synthesizer import Synthesizer, load_voice

__all__ = ["Synthesizer", "load_voice", "loudspeaker", "wav_file"]
