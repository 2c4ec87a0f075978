"""A rule of your own: the large model opens each sentence and writes every number."""

import tenuto


def route(step: tenuto.Step) -> str:
    small, large = step.models
    opens_sentence = not step.text or step.text.endswith((".", "!", "?", "\n"))
    is_number = any(character.isdigit() for character in step.proposal)
    return large if opens_sentence or is_number or step.confidence < 0.6 else small


if __name__ == "__main__":
    with tenuto.load(tenuto.Team(["smollm2:135m", "smollm2:1.7b"], route=route)) as team:
        result = team.chat("A pen costs $3. What do 14 cost?", temperature=0).result()
        print(result.text, result.tokens_by_model, sep="\n")
