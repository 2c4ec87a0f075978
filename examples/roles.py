"""A chat template of your own, with roles that no model's template has: `memory` and `sensor`.

It writes ChatML's markers, so it suits SmolLM2 and Qwen. Only the template can write a marker: one
that is typed in a message stays text.
"""

import argparse

import tenuto

TEMPLATE = """\
<|im_start|>system
You are the assistant of a house. Answer in one sentence, from these facts.
{% for message in messages if message.role == "memory" %}
{{ message.content }}
{% endfor %}
{% for message in messages if message.role == "sensor" %}
The {{ message.name }} shows {{ message.content }}.
{% endfor %}
<|im_end|>
{% for message in messages if message.role in ("user", "assistant") %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

FACTS = [
    {"role": "memory", "content": "The dog is called Pepper."},
    {"role": "sensor", "name": "kitchen thermometer", "content": "17 degrees"},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="smollm2:360m")
options = parser.parse_args()

with tenuto.load(options.model, template=TEMPLATE) as model:
    for question in ("What is the dog called?", "What does the kitchen thermometer show?"):
        messages = [*FACTS, {"role": "user", "content": question}]
        print(question, model.chat(messages, temperature=0, max_tokens=30).result().text)
