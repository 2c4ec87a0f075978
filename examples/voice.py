"""A voice assistant that reads along while you speak, and stops when you cut in. Needs `voice`.

Your typing stands for a speech recognizer: give its partial transcripts to `hear`, and its final
one to `answer`. The model and the synthesizer take turns on the same cores.
"""

import argparse
import sys
import threading

from prompt_toolkit import PromptSession
from prompt_toolkit.patch_stdout import patch_stdout

import tenuto
from tenuto.voice import load_voice, loudspeaker, wav_file

SYSTEM = "You are a voice assistant. Answer in two short sentences."


class Assistant:
    def __init__(self, model, synthesize, speaker):
        self.model, self.synthesize, self.speaker = model, synthesize, speaker
        self.messages = [{"role": "system", "content": SYSTEM}]
        self.reading = model.prepare([*self.messages, {"role": "user", "content": ""}])
        self.reply = self.speaking = None
        self.phrases = []  # of this answer, each with the length of its sound

    def hear(self, words):
        self.stop_speaking()
        self.reading.cancel()  # what it has read stays
        self.reading = self.model.prepare([*self.messages, {"role": "user", "content": words}])

    def answer(self, words):
        self.stop_speaking()
        self.messages.append({"role": "user", "content": words})
        self.reply, self.phrases = self.model.chat(self.messages, temperature=0, max_tokens=80), []
        self.speaking = threading.Thread(target=self.speak)
        self.speaking.start()

    def speak(self):
        for phrase in self.reply.phrases(pause=True):  # nothing is computed inside this loop
            sound = self.synthesize(phrase)
            self.phrases.append((phrase, len(sound)))
            print(phrase, flush=True)
            self.speaker(sound)

    def stop_speaking(self):
        """The history gets only the phrases that were played to their ends."""
        if self.reply:
            self.reply.cancel()
            unplayed = self.speaker.stop()
            self.speaking.join()
            unplayed += self.speaker.stop()  # a phrase may have been on its way
            while unplayed > 0:
                unplayed -= self.phrases.pop()[1]
            heard = sum(len(phrase) for phrase, _ in self.phrases)
            self.messages.append(self.reply.interrupt(heard))
            self.reply = None


def listen_to_keys(assistant):
    def on_key(line):
        if line.text and (assistant.reply or line.text.endswith(" ")):
            assistant.hear(line.text.strip())

    keys = PromptSession("> ")
    keys.default_buffer.on_text_changed += on_key
    print("Type a question, and Enter. Type again to cut in. Ctrl-D ends the talk.")
    try:
        with patch_stdout():
            while True:
                assistant.answer(keys.prompt().strip())
    except (EOFError, KeyboardInterrupt):
        assistant.stop_speaking()


def listen_to_pipe(assistant):
    for line in sys.stdin:
        assistant.answer(line.strip())
        assistant.speaking.join()
        assistant.speaker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    parser.add_argument("--output", metavar="FILE.wav", help="write the sound; do not play it")
    options = parser.parse_args()

    synthesize = load_voice()  # downloaded once
    listen = listen_to_keys if sys.stdin.isatty() else listen_to_pipe
    with tenuto.load(options.model) as model:
        rate = synthesize.sample_rate
        with wav_file(options.output, rate) if options.output else loudspeaker(rate) as speaker:
            listen(Assistant(model, synthesize, speaker))
