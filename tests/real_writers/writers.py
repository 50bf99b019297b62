"""The real writers, and how each is run through its scenarios."""

import json
import os
import random
import socket
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image
from real_writers.mock_model import Script, serving
from real_writers.scenarios import SCENARIOS, Scenario

DRIVERS = Path(__file__).parent / "drivers"

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "ANONYMIZED_TELEMETRY": "false",
    "TRACELOOP_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def bash(command):
    return "bash", {"command": command}


@dataclass(frozen=True)
class Log:
    """One kind of log that a writer leaves."""

    format: str
    folder: str = "."
    has_system_prompt: bool = True
    has_schemas: bool = True


@dataclass(frozen=True)
class Writer:
    name: str
    environment: str | Path  # Its name in environments/, and in a run its folder.
    command: tuple  # The driver and its arguments.
    logs: tuple
    apis: tuple = ("chat", "responses", "anthropic")
    streaming: tuple = (False, True)
    can: frozenset = frozenset({"images"})
    shell_call: object = bash
    skips: tuple = ()  # The names of scenarios that it does not play.
    closing_command: str = ""  # Of a writer that wants a call in every reply, the one that ends its work.


def cli(name, *apis, log, **fields):
    """Returns a coding agent from npm. They always stream."""
    return Writer(name, "clis", ("run_clis.py", name), (log,), apis, streaming=(True,), **fields)


SPANS = (Log("otel"),)
SPANS_WITHOUT_TOOLS = (Log("otel", has_schemas=False),)
ALL = frozenset({"images", "server code", "server search", "stored history"})
WRITERS = [
    Writer("openllmetry", "sdks", ("run_sdks.py", "openllmetry"), SPANS, can=ALL),
    Writer("openinference", "sdks", ("run_sdks.py", "openinference"), SPANS, can=ALL),
    Writer("anthropic", "sdks", ("run_sdks.py", "own"), SPANS_WITHOUT_TOOLS, apis=("anthropic",), can=ALL),
    Writer("pydantic-ai", "sdks", ("run_pydantic_ai.py",), SPANS, can=ALL),
    Writer(
        "mini-swe-agent",
        "agents",
        ("run_mini_swe_agent.py",),
        (Log("mini-swe-agent", has_schemas=False),),
        streaming=(False,),
        closing_command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    ),
    Writer(
        "openhands",
        "agents",
        ("run_openhands.py",),
        (
            Log("openhands", "conversations", has_schemas=False),
            Log("openhands-completions", "completions", has_schemas=False),
        ),
        shell_call=lambda command: ("terminal", {"command": command}),
    ),
    cli("pi", "chat", "responses", "anthropic", log=Log("pi")),
    cli(
        "opencode",
        "chat",
        log=Log("opencode", has_system_prompt=False, has_schemas=False),
        # A race decides whether it sends the failed attempt back, as an empty turn that our rows lack.
        skips=("dropped connection",),
    ),
    cli(
        "gemini-cli",
        "gemini",
        log=Log("gemini-cli", has_system_prompt=False, has_schemas=False),
        shell_call=lambda command: ("run_shell_command", {"command": command}),
        can=frozenset(),  # Run headless, it sends no image for `@picture.png`.
    ),
    cli(
        "codex",
        "responses",
        log=Log("codex", has_schemas=False),
        shell_call=lambda command: ("exec_command", {"cmd": command}),
        can=frozenset({"images", "server search"}),
    ),
]


@dataclass(frozen=True)
class Job:
    """One scenario, played by one writer on one API."""

    writer: Writer = field(repr=False)
    api: str
    stream: bool
    scenario: Scenario

    @property
    def name(self):
        return f"{self.api}-{'streamed' if self.stream else 'plain'}-{self.scenario.name.replace(' ', '-')}"

    def is_possible(self):
        match self.scenario.needs:
            case "streams":
                return self.stream
            case "server code" | "server search" if self.api not in ("responses", "anthropic"):
                return False
            case "stored history" if self.api != "responses":
                return False
        return self.scenario.needs in {"", *self.writer.can} and self.scenario.name not in self.writer.skips

    def replies(self):
        replies = list(self.scenario.replies)
        if self.writer.closing_command:
            replies = [replace(reply, commands=reply.commands or ("echo next",)) for reply in replies]
            replies[-1] = replace(replies[-1], commands=(self.writer.closing_command,))
        return replies


def chosen_writers():
    """Returns the writers of the environments whose folders `TRACEMILL_WRITERS` lists, each with that folder."""
    folders = {folder.name: folder.absolute() for folder in map(Path, os.environ["TRACEMILL_WRITERS"].split())}
    return [replace(each, environment=folders[each.environment]) for each in WRITERS if each.environment in folders]


def jobs_of(writer):
    jobs = (Job(writer, api, stream, each) for api in writer.apis for stream in writer.streaming for each in SCENARIOS)
    return [job for job in jobs if job.is_possible()]


def play(writer, folder):
    """Runs all of a writer's jobs in one process, with logs in `folder`. Returns the scripts and its exit status."""
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], f"the writers run only under scripts/on-loopback, and not beside {interfaces}"

    jobs = jobs_of(writer)
    scripts = {job.name: Script(job.name, job.api, job.replies(), writer.shell_call) for job in jobs}
    home = folder / "home"
    home.mkdir()
    environment = writer.environment
    path = f"{environment / 'bin'}:{os.environ['PATH']}"
    driver, *arguments = writer.command
    with serving(scripts.values()) as url, open(folder / "output.txt", "w") as output:
        done = subprocess.run(
            [environment / "bin/python", DRIVERS / driver, *arguments],
            input=json.dumps([prepare(job, url, folder) for job in jobs]).encode(),
            stdout=output,
            stderr=output,
            cwd=home,
            env={"PATH": path, "HOME": str(home), "LANG": "C.UTF-8", **NO_TELEMETRY},
            timeout=900,
        )
    return scripts, done.returncode


def prepare(job, url, folder):
    """Makes a job's folder and image, and returns the job as a driver reads it."""
    (folder / job.name).mkdir()
    image = None
    if side := job.scenario.image_side:
        image = str(folder / f"noise-{side}.png")
        Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side)).save(image)
    return {
        "api": job.api,
        "url": f"{url}/{job.name}",
        "stream": job.stream,
        "questions": job.scenario.questions,
        "image": image,
        "needs": job.scenario.needs,
        "folder": str(folder / job.name),
    }
