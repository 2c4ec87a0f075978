"""Are the schemas that pydantic and zod write taken by a server, and are its answers valid?

mkdir zod && npm install --prefix zod zod && python benchmarks/schemas.py smollm2:360m --zod zod
"""

import argparse
import asyncio
from collections import Counter
from pathlib import Path

from generated_schemas import faults, from_pydantic, from_zod, named_in
from served import served

QUESTION = [{"role": "user", "content": "Give a short example value, in JSON."}]


async def outcome(client, name, schema, max_tokens):
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    body = {"model": "m", "messages": QUESTION, "response_format": format, "seed": 1}
    reply = await client.post("/v1/chat/completions", json=body | {"max_tokens": max_tokens})
    if reply.is_error:
        print(f"{name}: {reply.text}")
        return "refused"
    (choice,), unenforced = reply.json()["choices"], named_in(reply.json().get("notices", []))
    if choice["finish_reason"] != "stop":
        return "taken, unfinished"
    if found := faults(choice["message"]["content"], schema, unenforced):
        print(f"{name}: {found[0]}")
        return "taken, invalid"
    return "valid, with a notice" if unenforced else "valid"


async def main(options):
    sets = {"pydantic": from_pydantic()} | ({"zod": from_zod(options.zod)} if options.zod else {})
    with served({"m": options.model}) as server:
        async with server.client() as client:
            for source, schemas in sets.items():
                asked = (outcome(client, *item, options.max_tokens) for item in schemas.items())
                print(f"{source}, {len(schemas)}: {dict(Counter(await asyncio.gather(*asked)))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--zod", type=Path, help="a folder in which zod 4 is installed")
    parser.add_argument("--max-tokens", type=int, default=200)
    asyncio.run(main(parser.parse_args()))
