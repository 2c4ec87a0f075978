"""Measures how well texts reach their specialists, and what choosing costs.

    python benchmarks/routing.py DATA [--answers FILE]

DATA holds gsm8k-train-600.jsonl, humaneval-even.jsonl and mt-bench.jsonl. FILE has a model's
answers to GSM8K, as lines of {"name": "gsm8k/6", "text": "..."}. The texts below are model-written.
"""

import argparse
import re
import statistics
import time
from collections import Counter
from itertools import groupby
from pathlib import Path

import tasks

from tenuto.api.load import load_embedder
from tenuto.core.team import EMBEDDER, Specialist
from tenuto.decoding.topics import Embed, Topics

BUILT_IN = [Specialist("math", "math"), Specialist("code", "code")]
OWN = {
    "cooking": (
        "How long should I boil an egg?",
        "What can I use instead of butter in a cake?",
        "Give me a recipe for lentil soup.",
    ),
    "law": (
        "Can my landlord evict me without notice?",
        "What makes a contract legally binding?",
        "How do I sue someone in small claims court?",
    ),
}
NAMES = {None: "general"} | dict(enumerate(["math", "code", *OWN]))

QUESTIONS = {
    "cooking": (
        "Why did my souffle collapse?",
        "What is the secret of a creamy risotto?",
        "How do I know when salmon is done?",
        "I need a quick dinner with chickpeas.",
        "Should I marinate tofu before frying it?",
        "How do I keep a sourdough starter alive?",
        "Which knife is best for chopping vegetables?",
        "My chili is too salty. Can I save it?",
        "How are croissants made?",
        "What is the difference between braising and stewing?",
    ),
    "law": (
        "Is it legal to record a phone call?",
        "My employer has not paid my overtime. What can I do?",
        "What does power of attorney mean?",
        "Who is liable if a guest slips on my stairs?",
        "How do I register a trademark?",
        "What happens at a bail hearing?",
        "Can I contest a parking fine?",
        "Who inherits if there is no will?",
        "Can a shop refuse to refund a faulty product?",
        "What counts as defamation?",
    ),
    "general": (
        "Who painted the Sistine Chapel?",
        "How do bees find flowers?",
        "Write a song about the sea.",
        "How can I run faster?",
        "What should I pack for a trip to Norway?",
        "Why do we dream?",
        "Help me name my kitten.",
        "What caused the First World War?",
        "How do I stop procrastinating?",
        "Explain the offside rule.",
    ),
}

# A question, its answer, and who should write in turn.
MIXED = [
    (
        "Tell me a story about a lighthouse keeper.",
        "Old Marta had kept the lighthouse for most of her life. One night a storm cut the island "
        "off from the coast. She had to work out how many nights the oil would last. There were 84 "
        "liters, and the lamp burned 6 a night, so 84 / 6 = 14 nights. Half of that is 14 / 2 = 7. "
        "Marta sighed with relief and climbed the winding stairs. Far out at sea, a ship saw her "
        "light and turned for home. The wind sang until dawn.",
        ["general", "math", "general"],
    ),
    (
        "Write a tale about a robot who learns to greet people.",
        "Bolt was the loneliest robot in the whole factory. One evening he had an idea.\n"
        "```python\ndef greet(name):\n    # She smiled at him, and the sun rose over the hills.\n"
        "    return f'Hello, {name}!'\n```\nThe next morning the workers stopped and waved back at "
        "him. He was never lonely again, and his heart hummed with joy.",
        ["general", "code", "general"],
    ),
    (
        "A hall has 12 rows of 15 chairs. How many chairs are there?",
        "We multiply the rows by the chairs in each: 12 * 15 = 180. You can check it with a short "
        "Python function that returns the product.\n```python\nprint(12 * 15)\n```\nIf 20 chairs "
        "are taken away, 180 - 20 = 160 are left. So the final answer is 180 chairs in total.",
        ["math", "code", "math"],
    ),
    (
        "Tell me about the pyramids of Giza.",
        "The pyramids were built as tombs for the pharaohs of Egypt. The largest was finished in "
        "about 2560 BC and stood 146 meters tall. Its volume is a third of the base area times the "
        "height: 230 * 230 * 146 / 3. Multiplying gives 7,723,400, and dividing by 3 gives "
        "2,574,467. Historians still debate how the workers moved the stones. Today travellers "
        "come from all over the world to admire them.",
        ["general", "math", "general"],
    ),
    (
        "Write a function that reverses a string, and then a poem about mirrors.",
        "This function uses a slice with a negative step.\n```python\ndef reverse(text):\n"
        "    return text[::-1]\n```\nAnd here is your poem:\n\nThe silver glass remembers every "
        "face,\nAnd gives it back with left and right undone.\nIt keeps no sorrow and it leaves no "
        "trace,\nBut holds the morning, trembling, like the sun.\n",
        ["code", "general"],
    ),
    (
        "Describe a day on a farm.",
        "The farmer rises at 5 and milks her 40 cows. Her two sons carry the eggs to the kitchen. "
        "At noon they all eat in the shade of an oak. In the afternoon she sells cheese to the "
        "neighbours. By 9 the house is dark, and everyone is asleep.",
        ["general"],
    ),
]


def writers(topics: Topics, question: str, answer: str) -> list[str]:
    """Who writes in turn, if the choice is made before each sentence and line."""
    chosen = [topics.choose(question, "", None)]
    for end in re.finditer(r"[.!?](?= \S)|\n(?=.)", answer):
        chosen.append(topics.choose(question, answer[: end.end()], chosen[-1]))
    return [NAMES[writer] for writer, _ in groupby(chosen)]


def report(topics: Topics, name: str, wanted: str, questions: list[str]) -> None:
    counts = Counter(NAMES[topics.choose(question, "", None)] for question in questions)
    print(f"{name}: {counts.pop(wanted, 0)} of {len(questions)} to {wanted}", dict(counts) or "")


def held_out(topics: Topics, data: Path) -> None:
    problems = tasks.gsm8k(data / "gsm8k-train-600.jsonl")[tasks.CALIBRATION :]
    report(topics, "GSM8K", "math", [problem.prompt for problem in problems])
    path = data / "humaneval-even.jsonl"
    report(topics, "HumanEval", "code", [problem.prompt for problem in tasks.humaneval(path)])
    report(topics, "HumanEval, bare", "code", [record["prompt"] for record in tasks.records(path)])
    bench = tasks.records(data / "mt-bench.jsonl")
    for category in ("writing", "roleplay"):
        questions = [record["turns"][0] for record in bench if record["category"] == category]
        report(topics, f"MT-Bench {category}", "general", questions)


def solutions(topics: Topics, data: Path, answers: Path) -> None:
    prompts = {each.name: each.prompt for each in tasks.gsm8k(data / "gsm8k-train-600.jsonl")}
    records = tasks.records(answers)
    switches = [len(writers(topics, prompts[each["name"]], each["text"])) - 1 for each in records]
    print(f"Solutions: {sum(switches)} switches; {switches.count(0)} of {len(records)} have none")


def mixed(topics: Topics) -> None:
    for question, answer, wanted in MIXED:
        found = writers(topics, question, answer)
        print("Mixed:", " > ".join(found), "" if found == wanted else f"(wanted {wanted})")


def own_topics(embed: Embed) -> None:
    topics = Topics(BUILT_IN + [Specialist(name, examples=OWN[name]) for name in OWN], embed)
    for name, questions in QUESTIONS.items():
        report(topics, "With topics of three examples", name, list(questions))


def timed(embed: Embed) -> Topics:
    began = time.perf_counter()
    topics = Topics(BUILT_IN, embed)
    print(f"Construction: {time.perf_counter() - began:.2f} s")
    sentences = [each for _, answer, _ in MIXED for each in answer.split(". ") if "`" not in each]
    sentences = [each for each in sentences if len(each) > 40]
    for offset, repeats in enumerate((0, 2000)):  # each on its own sentences, to miss the cache
        earlier, seconds = "A line that was written earlier, fifty bytes long\n" * repeats, []
        for sentence in sentences[offset::2]:
            began = time.perf_counter()
            topics.choose("", f"{earlier}{sentence}.", None)
            seconds.append(time.perf_counter() - began)
        print(f"A choice after {len(earlier)} bytes: {1000 * statistics.median(seconds):.1f} ms")
    return topics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--answers", type=Path)
    arguments = parser.parse_args()
    with load_embedder(EMBEDDER) as embedder:

        def embed(texts):
            return embedder.embed(texts).vectors

        topics = timed(embed)
        held_out(topics, arguments.data)
        if arguments.answers:
            solutions(topics, arguments.data, arguments.answers)
        mixed(topics)
        own_topics(embed)


if __name__ == "__main__":
    main()
