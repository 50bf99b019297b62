"""Runs a pydantic-ai agent with its own instrumentation."""

import asyncio
from pathlib import Path

from jobs import MODELS, SYSTEM, base_url, going_on, read_jobs
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from span_files import traced

CLASSES = {
    "chat": (OpenAIChatModel, OpenAIProvider),
    "responses": (OpenAIResponsesModel, OpenAIProvider),
    "anthropic": (AnthropicModel, AnthropicProvider),
}


def bash(command: str) -> str:
    """Runs a command."""
    return f"Ran {command}\n"


async def take_all(_, events):
    async for _ in events:
        pass


async def converse(job):
    model_class, provider_class = CLASSES[job.api]
    model = model_class(MODELS[job.api], provider=provider_class(base_url=base_url(job), api_key="none"))
    settings = {"max_tokens": 1000}
    if job.needs == "stored history":
        settings["openai_previous_response_id"] = "auto"
    agent = Agent(model, system_prompt=SYSTEM, instructions="Answer briefly.", tools=[bash], model_settings=settings)
    history = []
    for question in job.questions:
        prompt = [question, BinaryContent.from_path(Path(job.image))] if job.image else question
        with going_on():
            handler = take_all if job.stream else None
            result = await agent.run(prompt, message_history=history, event_stream_handler=handler)
            history = result.all_messages()


async def main():
    Agent.instrument_all()
    for job in read_jobs():
        with traced(job):
            await converse(job)


asyncio.run(main())
