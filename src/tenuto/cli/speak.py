"""`tenuto speak`."""

from typing import Annotated

from typer import Option

from tenuto.cli import options
from tenuto.cli.inputs import read_question
from tenuto.cli.partners import Partners
from tenuto.cli.source import load_showing_progress
from tenuto.core.options import LoadOptions
from tenuto.core.settings import Settings, SettingsChanges

Voice = Annotated[str, Option(metavar="NAME|FILE", help="A Piper voice, or its .onnx file.")]
Output = Annotated[str | None, Option(metavar="FILE.wav", help="Write the sound; do not play it.")]


@options.with_load_options
def speak(
    model: options.Model,
    prompt: options.Prompt = None,
    output: Output = None,
    voice: Voice = "en_US-ljspeech-medium",
    system: options.System = None,
    template: options.Template = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    max_tokens: options.MaxTokens = None,
    draft: options.Draft = None,
    *,
    load_options: LoadOptions,
) -> None:
    """Speak the answer to a prompt, phrase by phrase."""
    from tenuto.cli.answer import print_speed
    from tenuto.cli.screen import write
    from tenuto.voice import load_voice, loudspeaker, wav_file

    changes = SettingsChanges(
        temperature=temperature, seed=seed, max_tokens=max_tokens, draft=draft
    )
    Settings().updated(changes)  # a mistake should not wait for a download
    question = read_question(prompt)
    synthesize = load_voice(voice, load_options.threads)
    rate = synthesize.sample_rate
    with (
        loudspeaker(rate) if output is None else wav_file(output, rate) as play,
        load_showing_progress(model, template, load_options, **Partners(draft).to_load) as loaded,
        loaded.chat(question, system=system, **changes) as reply,
    ):
        for phrase in reply.phrases(pause=True):
            write(phrase)
            play(synthesize(phrase))
        write("\n")
        print_speed(reply.result())
