"""A web app in which any number of visitors share one model. Open it in several tabs."""

import argparse
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI
from fastapi.responses import HTMLResponse, PlainTextResponse, StreamingResponse

import tenuto

PAGE = """<!doctype html><title>Ask</title>
<form><input name="question" aria-label="Question" size="60" required> <button>Ask</button></form>
<main style="white-space: pre-wrap"></main>
<script>
  document.forms[0].onsubmit = async (event) => {
    event.preventDefault();
    const question = event.target.question.value, turn = document.createElement("p");
    turn.append(question, "\\n");  // append() makes text, never markup
    document.querySelector("main").prepend(turn);
    const headers = {"Content-Type": "application/json"};
    const reply = await fetch("ask", {method: "POST", headers, body: JSON.stringify({question})});
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let read; !(read = await reader.read()).done; ) turn.append(read.value);
  };
</script>"""


def create_app(model):
    app = FastAPI()

    @app.get("/")
    def page():
        return HTMLResponse(PAGE)

    @app.post("/ask")
    def ask(question: Annotated[str, Body(embed=True)]):
        try:
            reply = model.chat(question)  # it joins the answers under way, at the next step
        except tenuto.ContextOverflowError as error:
            return PlainTextResponse(str(error), 400)
        except tenuto.LimitError as error:  # hundreds are waiting already
            return PlainTextResponse(str(error), 503)
        return StreamingResponse(stream(reply), media_type="text/plain")

    return app


async def stream(reply):
    async with reply:  # a visitor who leaves ends this block, and that cancels the answer
        async for text in reply:
            yield text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    with tenuto.load(options.model) as model:
        uvicorn.run(create_app(model), port=options.port)
