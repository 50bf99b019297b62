"""Runs an agent of the OpenHands SDK with its terminal. It writes both its events and its completion logs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import base_url, going_on, image_url, litellm_model, read_jobs
from openhands.sdk import LLM, Agent, Conversation, ImageContent, Message, TextContent, Tool
from openhands.tools.terminal import TerminalTool


def converse(job):
    llm = LLM(
        model=litellm_model(job),
        base_url=base_url(job),
        api_key="none",
        api_mode="responses" if job.api == "responses" else "chat",
        stream=job.stream,
        retry_min_wait=0,
        retry_max_wait=0,
        log_completions=True,
        log_completions_folder=str(Path(job.folder, "completions")),
    )
    conversation = Conversation(
        Agent(llm=llm, tools=[Tool(name=TerminalTool.name, params={"terminal_type": "subprocess"})]),
        workspace=Path.cwd(),
        persistence_dir=Path(job.folder, "conversations"),
        token_callbacks=[lambda _: None] if job.stream else None,
        max_iteration_per_run=8,
        visualizer=None,
    )
    for question in job.questions:
        images = [ImageContent(image_urls=[image_url(job)])] if job.image else []
        with going_on():
            conversation.send_message(Message(role="user", content=[TextContent(text=question), *images]))
            conversation.run()
    conversation.close()


# Each terminal sleeps for a second as it starts.
with ThreadPoolExecutor(4) as pool:
    list(pool.map(converse, read_jobs()))
