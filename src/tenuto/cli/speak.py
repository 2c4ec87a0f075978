"""`tenuto speak`."""

from typing import Annotated, Any

from tenuto.cli import options
from tenuto.cli.inputs import read_question
from tenuto.cli.options import option
from tenuto.cli.source import load_showing_progress
from tenuto.core.options import LoadOptions

Voice = Annotated[str, option("NAME|FILE", "A Piper voice, or its .onnx file.")]
Output = Annotated[str | None, option("FILE.wav", "Write the sound; do not play it.")]


@options.with_load_options
@options.with_settings.only("temperature", "seed", "max_tokens")
@options.with_team_options.only("draft")
def command(
    model: options.Model,
    prompt: options.Prompt = None,
    output: Output = None,
    voice: Voice = "en_US-ljspeech-medium",
    system: options.System = None,
    template: options.Template = None,
    *,
    settings: dict[str, Any],
    team: options.TeamOptions,
    load_options: LoadOptions,
) -> None:
    """Speak the answer to a prompt, phrase by phrase."""
    from tenuto.cli.answer import print_speed
    from tenuto.cli.screen import write
    from tenuto.voice import load_voice, loudspeaker, wav_file

    question = read_question(prompt)
    synthesize = load_voice(voice, load_options.threads)
    rate = synthesize.sample_rate
    with (
        loudspeaker(rate) if output is None else wav_file(output, rate) as play,
        load_showing_progress(model, template, load_options, **team.to_load) as loaded,
        loaded.chat(question, system=system, **settings, **team.to_load) as reply,
    ):
        for phrase in reply.phrases(pause=True):
            write(phrase)
            play(synthesize(phrase))
        write("\n")
        print_speed(reply.result())
