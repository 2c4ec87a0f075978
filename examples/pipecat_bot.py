"""A Pipecat pipeline on `tenuto serve`, which reads each interim transcript as it comes.

Scripted frames stand for a person here. In a real bot, the transport's input and a recognizer go
before `ReadAhead`, and a synthesizer and the transport's output go where `Printer` is.
"""

import argparse
import asyncio

import httpx
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.workers.runner import WorkerRunner

SYSTEM = "You are a voice assistant. Answer in two short sentences."
QUESTIONS = ["Why is the sky blue on a clear day?", "And why is it red in the evening?"]


class ReadAhead(FrameProcessor):
    """Give its requests the tools that the model gets, if there are any."""

    def __init__(self, client, model, context):
        super().__init__()
        self.client, self.model, self.context, self.reading = client, model, context, None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterimTranscriptionFrame):
            if self.reading:
                await self.cancel_task(self.reading)  # what it has read stays
            messages = [{"role": "system", "content": SYSTEM}, *self.context.get_messages()]
            messages.append({"role": "user", "content": frame.text})
            body = {"model": self.model, "messages": messages, "prepare": True}
            self.reading = self.create_task(self.client.post("chat/completions", json=body))
        await self.push_frame(frame, direction)


class Printer(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.answered = asyncio.Event()

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.LLMTextFrame):
            print(frame.text, end="", flush=True)
        elif isinstance(frame, frames.LLMFullResponseEndFrame):
            print()
            self.answered.set()
        await self.push_frame(frame, direction)


async def talk(worker, printer):
    for question in QUESTIONS:
        words = question.split()
        for count in range(1, len(words)):
            heard = " ".join(words[:count])
            await worker.queue_frame(frames.InterimTranscriptionFrame(heard, "person", ""))
            await asyncio.sleep(0.4)
        print(f"> {question}")
        printer.answered.clear()
        message = {"role": "user", "content": question}
        await worker.queue_frame(frames.LLMMessagesAppendFrame([message], run_llm=True))
        await printer.answered.wait()
    await worker.queue_frame(frames.EndFrame())


async def main(url, model):
    context, printer = LLMContext(), Printer()
    user, assistant = LLMContextAggregatorPair(context)
    settings = OpenAILLMService.Settings(model=model, system_instruction=SYSTEM)
    llm = OpenAILLMService(base_url=url, api_key="none", settings=settings)
    async with httpx.AsyncClient(base_url=url, timeout=None) as client:
        steps = [ReadAhead(client, model, context), user, llm, printer, assistant]
        worker, runner = PipelineWorker(Pipeline(steps)), WorkerRunner()
        await runner.add_workers(worker)
        await asyncio.gather(runner.run(), talk(worker, printer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2:360m")
    parser.add_argument("--url", default="http://127.0.0.1:11434/v1")
    options = parser.parse_args()
    asyncio.run(main(options.url, options.model))
