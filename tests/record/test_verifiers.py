"""Episodes of the real verifiers package."""

import asyncio
import datetime
import enum
import json
import re
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from support import ROOT, build, needs_module, table

from tracemill import Recorder, read_episodes

LOGPROBS = np.array([-0.123456789, -1e-30], np.float32)
CASES = {
    "routed experts that are not UTF-8": {"routed_experts": np.arange(238, 256, dtype=np.uint8).reshape(3, 3, 2)},
    "a sampling mask": {"sampling_mask": {"ids": np.int32([200, 151000, 8]), "counts": np.int32([2, 1])}},
    "a sampling mask whose bytes are ASCII": {"sampling_mask": {"ids": np.int32([65, 66]), "counts": np.int32([1, 1])}},
    "top logprobs": {
        "top_logprobs": {
            "ids": np.int32([7, 200, 8]),
            "logprobs": np.float32([-0.1, -np.inf, -1e-30]),
            "counts": np.int32([2, 1]),
        }
    },
}


@pytest.fixture
def vf():
    return needs_module("verifiers.v1")


def make_episode(vf, data, declared=None, **arrays):
    from verifiers.v1.graph import MessageNode
    from verifiers.v1.trace import AgentInfo, TraceTask
    from verifiers.v1.types import SamplingMask, TopLogprobs

    kinds = {"sampling_mask": SamplingMask, "top_logprobs": TopLogprobs}
    reply = MessageNode(
        message=vf.AssistantMessage(content="4"),
        sampled=True,
        token_ids=[1, 7, 8],
        mask=[False, True, True],
        logprobs=LOGPROBS,
        **{name: kinds[name](**value) if name in kinds else value for name, value in arrays.items()},
    )
    task = (TraceTask[declared] if declared else TraceTask)(type="Task", data=data)
    trace = vf.Trace(task=task, agent=AgentInfo(config=vf.AgentConfig()), nodes=[reply], ok=True)
    return (vf.Episode[declared] if declared else vf.Episode)(task=task, traces=[trace], ok=True)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_arrays_survive(tmp_path, vf, case, as_dict):
    [(name, value)] = CASES[case].items()
    episode = make_episode(vf, vf.TaskData(prompt="2+2?"), **CASES[case])
    with Recorder(tmp_path / "run") as run:
        run.episode(episode.model_dump() if as_dict else episode)

    [found] = read_episodes(tmp_path / "run")
    reply = found["traces"][0]["nodes"][0]
    [stored] = table(build(tmp_path / "run", tmp_path / "out", strict=True), "messages")
    assert reply["logprobs"].tobytes() == np.float32(stored["logprobs"]).tobytes() == LOGPROBS.tobytes()
    if name == "routed_experts":
        np.testing.assert_array_equal(reply[name], value, strict=True)
        assert stored[name] == {"dtype": "uint8", "shape": [3, 3, 2], "data": value.tobytes()}
    else:
        for field, array in value.items():
            np.testing.assert_array_equal(reply[name][field], array, strict=True)
            assert stored[name][field] == array.tolist()


@pytest.mark.parametrize("declared_as_base", [False, True])
def test_typed_task_fields_survive(tmp_path, vf, declared_as_base):
    from pydantic import BeforeValidator, PlainSerializer

    class Level(enum.Enum):
        HARD = "hard"

    class Puzzle(vf.TaskData):
        level: Level
        source: Path
        made: datetime.datetime
        allowed: datetime.timedelta
        corner: tuple[int, float]
        tags: frozenset[str]
        seed: int
        blob: bytes
        moves: Annotated[list[str], PlainSerializer(" ".join), BeforeValidator(str.split)]

    data = Puzzle(
        level=Level.HARD,
        source=Path("a/b"),
        made=datetime.datetime(2026, 1, 2, 3, 4, 5, 6),
        allowed=datetime.timedelta(seconds=1.5),
        corner=(1, 0.1 + 0.2),
        tags={"y", "x"},
        seed=2**100 + 1,
        blob=b"\xff",
        moves="up left",
    )
    Recorder(tmp_path / "run").episode(make_episode(vf, data, vf.TaskData if declared_as_base else None))
    [found] = read_episodes(tmp_path / "run")
    assert Puzzle.model_validate(found["task"]["data"]) == data == Puzzle(**found["traces"][0]["task"]["data"])
    [stored] = table(build(tmp_path / "run", tmp_path / "out", strict=True), "episodes")
    [blob] = stored["arrays"]
    assert Puzzle.model_validate(json.loads(stored["task"])["data"] | {"blob": blob["data"]}) == data


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "4"}}
        body = json.dumps({"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def model_url():
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def sums_plugin(vf):
    """A taskset, and a harness that makes one model call in this process."""
    from openai import AsyncOpenAI

    class SumData(vf.TaskData):
        answer: int

    class Sum(vf.Task[SumData]):
        @vf.reward
        async def correct(self, trace):
            return float(trace.nodes[-1].message.content == str(self.data.answer))

    class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
        def load(self):
            return [Sum(SumData(prompt=f"2+{term}?", answer=2 + term)) for term in (2, 3)]

    class OneCall(vf.Harness[vf.HarnessConfig]):
        EXECUTES_CODE = NEEDS_CONTAINER = False

        async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
            assert endpoint.startswith("http://127.0.0.1:")
            async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
                await client.chat.completions.create(model="m", messages=[{"role": "user", "content": data.prompt}])
            return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    plugin = types.ModuleType("sums")
    vars(plugin).update(Sums=Sums, OneCall=OneCall, __all__=["Sums", "OneCall"])
    return plugin


def test_the_documented_hook(tmp_path, vf, model_url, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(sys.modules, "sums", sums_plugin(vf))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recording.md").read_text(), re.DOTALL)
    example = {}
    exec(next(block for block in blocks if "on_complete" in block), example)
    # The default runtime and the default client are both remote services.
    config = vf.resolve_env_config({"taskset": {"id": "sums"}, "agent": {"runtime": {"type": "subprocess"}}})
    client = vf.EvalClientConfig(base_url=model_url, api_key_var="NO_KEY_NEEDED")
    episodes = asyncio.run(
        example["evaluate"](vf.load_environment(config), vf.ModelContext("m", client), tmp_path / "run")
    )

    assert [episode.ok for episode in episodes] == [True] * 4
    assert {found["id"] for found in read_episodes(tmp_path / "run")} == {episode.id for episode in episodes}
    traces = table(build(tmp_path / "run", tmp_path / "out", strict=True), "traces")
    scored = sorted((json.loads(trace["task"])["data"]["answer"], trace["reward"]) for trace in traces)
    assert scored == [(4, 1.0), (4, 1.0), (5, 0.0), (5, 0.0)]
