"""pi, OpenCode, Gemini CLI and OpenHands: each reply is trained once, behind the context that the model saw."""

import json
import random

import pytest
from support import build, table, view, write_jsonl


@pytest.fixture
def built(tmp_path):
    def run(files, **options):
        for name, records in (files if isinstance(files, dict) else {"session.jsonl": files}).items():
            write_jsonl(tmp_path / "logs" / name, records)
        return build(tmp_path / "logs", tmp_path / "out", **options)

    return run


def trained(out):
    """For the text of each trained reply, the texts before it."""
    found = {}
    for row in view(out, "sft"):
        texts = [message.get("content") for message in row["prompt"] + row["completion"]]
        for at, message in enumerate(row["completion"], len(row["prompt"])):
            if message["role"] == "assistant":
                assert texts[at] not in found
                found[texts[at]] = texts[:at]
    return found


def signals(out, *names):
    return [tuple(trace[name] for name in names) for trace in table(out, "traces")]


SESSION, FORK = "0199aaaa-0000-7000-8000-00000000000a", "0199aaaa-0000-7000-8000-00000000000b"


def pi(*entries, session=SESSION, **header):
    lines = [
        {"type": "session", "version": 3, "id": session, "timestamp": "2026-01-01T00:00:00Z", "cwd": "/", **header}
    ]
    for at, entry in enumerate(entries):
        place = {"id": f"e{at}", "parentId": f"e{at - 1}" if at else None, "timestamp": "2026-01-01T00:00:01Z"}
        lines.append(place | entry)
    return lines


def said(role, text, *calls, stop="stop", entry=(), **fields):
    blocks = [{"type": "text", "text": text}]
    blocks += [{"type": "toolCall", "id": call, "name": "bash", "arguments": {"command": call}} for call in calls]
    if role == "assistant":
        fields |= {"stopReason": stop, "usage": {"input": 1, "cacheRead": 2, "cacheWrite": 4, "output": 3}}
    return {"type": "message", "message": {"role": role, "content": blocks, "model": "m", **fields}, **dict(entry)}


@pytest.mark.parametrize(("role", "column"), [("user", "parts"), ("assistant", "extra")])
def test_pi_keeps_a_block_of_an_unknown_kind_and_trains_no_reply_from_there_on(built, role, column):
    odd = said(role, "odd")
    odd["message"]["content"].append({"type": "hologram"})
    before = [said("user", "q"), said("assistant", "a")] + [said("user", "more")] * (role == "assistant")
    out = built(pi(*before, odd, said("user", "go on"), said("assistant", "b")))
    assert trained(out) == {"a": ["q"]}
    assert [row["content"] for row in table(out, "messages") if "hologram" in (row[column] or "")] == ["odd"]


def test_pi_leaves_out_aborted_replies_and_abandoned_branches(built):
    out = built(
        pi(
            said("user", "q"),
            said("assistant", "cut", "c0", stop="aborted"),
            said("user", "again"),
            said("assistant", "a", "c1", "c2", stop="toolUse"),
            said("toolResult", "no\n\nCommand exited with code 2", toolCallId="c1", isError=True),
            said("user", "left"),
            said("assistant", "abandoned"),
            {"type": "model_change", "parentId": "e4"},
            {"type": "custom_message", "content": "hint"},
            said("assistant", "b"),
        )
    )
    before = ["q", "again", "a", "no\n\nCommand exited with code 2", "No result provided", "hint"]
    assert trained(out) == {"a": ["q", "again"], "b": before}
    assert signals(out, "replies", "input_tokens", "interruptions", "nonzero_calls") == [(4, 28, 1, 1)]


@pytest.mark.parametrize("version", [1, 3])
def test_pi_compaction_keeps_what_follows_an_entry(built, version):
    compaction = {"type": "compaction", "summary": "SUM"}
    compaction |= {"firstKeptEntryId": "e2"} if version == 3 else {"firstKeptEntryIndex": 3}
    turns = [said("user", "q"), said("assistant", "a"), {"type": "label"}, said("user", "r"), said("assistant", "b")]
    header, *entries = pi(*turns, compaction, said("user", "s"), said("assistant", "c"))
    if version == 1:
        entries = [{key: entry[key] for key in entry.keys() - {"id", "parentId"}} for entry in entries]
    found = trained(built([header, *entries]))
    assert found["b"] == ["q", "a", "r"] and found["c"][1:] == ["r", "b", "s"] and "<summary>\nSUM\n" in found["c"][0]


def test_pi_trains_nothing_after_a_missing_entry(built):
    lines = pi(*(said(role, role + text) for text in "12" for role in ("user", "assistant")))
    assert trained(built(lines[:3] + lines[4:])) == {"assistant1": ["user1"]}


def test_a_pi_fork_trains_only_its_own_replies(built):
    shared = said("user", "q"), said("assistant", "a")
    header = {"parentSession": f"/x/2026_{SESSION}.jsonl", "timestamp": "2026-01-02T00:00:00Z"}
    fork = pi(*shared, said("user", "r"), said("assistant", "b"), session=FORK, **header)
    out = built({"a-fork.jsonl": fork, "parent.jsonl": pi(*shared)})
    assert trained(out) == {"a": ["q"], "b": ["q", "a", "r"]}
    assert signals(out, "trace_id", "output_tokens") == [(SESSION, 3), (FORK, 3)]


def test_any_pi_tree_trains_the_path_to_its_last_entry(built):
    rng, files, wanted = random.Random(0), {}, {}
    for number in range(20):
        entries, paths = [], {None: []}
        for at in range(0, 16, 2):
            parent = rng.choice(list(paths)[-3:])
            entries += [
                said("user", f"q{number}.{at}", entry={"parentId": parent}),
                said("assistant", f"a{number}.{at}"),
            ]
            paths[f"e{at + 1}"] = path = [*paths[parent], f"q{number}.{at}", f"a{number}.{at}"]
        files[f"{number}.jsonl"] = pi(*entries, session=f"s{number}")
        wanted |= {path[at]: path[:at] for at in range(1, len(path), 2)}
    assert trained(built(files)) == wanted


def opencode(*messages, session="ses_a", created=1, **info):
    listed = [
        {"info": {"id": f"msg_{at}", "sessionID": session, "time": {"created": 1000 * at + 1000}} | own, "parts": parts}
        for at, (own, parts) in enumerate(messages)
    ]
    return [{"info": {"id": session, "projectID": "p", "time": {"created": created}, **info}, "messages": listed}]


def asks(text, *parts):
    return {"role": "user"}, [{"type": "text", "text": text}, *parts]


def step(text, *parts):
    tokens = {"input": 1, "output": 2, "reasoning": 3, "cache": {"read": 4, "write": 5}}
    end = {"type": "step-finish", "reason": "stop", "tokens": tokens}
    return [{"type": "step-start"}, {"type": "text", "text": text}, *parts, end]


def answers(text, *parts, **info):
    return {"role": "assistant", "modelID": "m", "finish": "stop", **info}, step(text, *parts)


def tool(name, **state):
    return {"type": "tool", "tool": "bash", "callID": name, "state": {"status": "completed", "input": {}, **state}}


def test_opencode_prunes_results_and_compacts(built):
    out = built(
        opencode(
            asks("q", {"type": "text", "text": "unsent", "ignored": True}),
            answers("a", tool("c", output="long", time={"compacted": 3500}, metadata={"exit": 1})),
            answers("b"),
            asks("r"),
            answers("c"),
            ({"role": "user"}, [{"type": "compaction", "tail_start_id": "msg_3"}]),
            answers("summary", summary=True),
            asks("s"),
            answers("d"),
        )
    )
    assert trained(out) == {
        "a": ["q"],
        "b": ["q", "a", "long"],
        "c": ["q", "a", "[Old tool result content cleared]", "b", "r"],
        "d": ["What did we do so far?", "summary", "r", "c", "s"],
    }
    assert signals(out, "input_tokens", "output_tokens", "nonzero_calls") == [(50, 25, 1)]


def test_opencode_does_not_train_what_was_stopped_failed_scripted_or_reverted(built):
    refusal = tool("c", status="error", error="The user rejected permission to use this specific tool call.")
    out = built(
        opencode(
            asks("q"),
            answers("stopped", error={"name": "MessageAbortedError"}),
            asks("r"),
            answers("failed", error={"name": "APIError"}),
            ({"role": "assistant"}, [tool("mine", output="ls")]),
            ({"role": "assistant"}, step("a", refusal) + step("b")),
            asks("s"),
            answers("reverted"),
            revert={"messageID": "msg_6"},
        ),
        mask="none",
    )
    found = trained(out)
    assert found.keys() == {"a", "b"} and [text for text in found["a"] if text] == ["q", "stopped", "r", "ls"]
    assert signals(out, "refused_calls", "interruptions") == [(1, 1)]


def test_opencode_does_not_train_an_attempt_that_broke_off(built):
    retried = {"role": "assistant", "finish": "stop"}, step("half")[:-1] + step("whole")
    assert trained(built(opencode(asks("q"), answers("a"), asks("r"), retried))).keys() == {"a"}


def test_opencode_forks_and_subagents(built):
    shared = asks("q"), answers("a")
    files = {
        "fork.json": opencode(*shared, asks("r"), answers("b"), session="ses_f", created=9),
        "main.json": opencode(*shared),
        "child.json": opencode(asks("look"), answers("found"), session="ses_c", created=5, parentID="ses_a"),
    }
    out = built(files)
    assert trained(out) == {"a": ["q"], "b": ["q", "a", "r"], "found": ["look"]}
    assert signals(out, "episode_id", "agent") == [("ses_a", "main"), ("ses_a", "subagent"), ("ses_f", "main")]
    main, subagent, fork = (trace["family"] for trace in table(out, "traces"))
    assert main == fork is not None and subagent is None


GEMINI = {"sessionId": "s", "projectHash": "p", "startTime": "2026-01-01T00:00:00Z"}


def turn(kind, text, **fields):
    tokens = {"tokens": {"input": 5, "output": 1, "thoughts": 2}} if kind == "gemini" else {}
    return {"id": text, "type": kind, "content": text, **tokens, **fields}


def response(name, output):
    return [{"functionResponse": {"id": name, "name": "run_shell_command", "response": {"output": output}}}]


def ran(name, output, **fields):
    return {
        "id": name,
        "name": "run_shell_command",
        "args": {},
        "status": "success",
        "result": response(name, output),
    } | fields


def test_gemini_takes_the_last_version_of_a_message_and_rewinds(built):
    out = built(
        [
            GEMINI,
            turn("user", "/model"),
            turn("user", "/srv/x.py is slow"),
            turn("gemini", "a"),
            {"$set": {"lastUpdated": "now"}},
            turn("gemini", "a", toolCalls=[ran("c", "Exit Code: 1")]),
            turn("user", "again", content=response("c", "Exit Code: 1")),
            turn("gemini", "b"),
            turn("user", "undone"),
            turn("gemini", "gone"),
            {"$rewindTo": "undone"},
            turn("user", "r"),
            turn("info", "Request cancelled."),
            turn("gemini", "c"),
        ]
    )
    found = trained(out)
    assert found.keys() == {"a", "b", "c"} and found["c"] == ["/srv/x.py is slow", "a", "Exit Code: 1", "b", "r"]
    assert signals(out, "output_tokens", "nonzero_calls", "interruptions") == [(12, 1, 1)]


def test_gemini_goes_on_from_a_checkpoint_or_a_patch(built):
    first = turn("gemini", "a", toolCalls=[ran("c", "long")])
    patch = {"$patch": {"id": "a", "toolCalls": [{"id": "c", "result": response("c", "masked")}]}}
    checkpoint = {"$set": {"messages": [turn("user", "summary"), turn("gemini", "Got it."), turn("user", "r")]}}
    lines = [GEMINI, turn("user", "q"), first, patch, turn("gemini", "b"), checkpoint, turn("gemini", "c")]
    assert trained(built(lines)) == {"a": ["q"], "b": ["q", "a", "masked"], "c": ["summary", "Got it.", "r"]}


@pytest.mark.parametrize("text", ["At fi", "[The previous response was interrupted before it completed.]"])
def test_gemini_keeps_a_broken_stream_and_its_own_turns_as_context(built, text):
    turns = [turn("user", "q"), turn("gemini", "a"), turn("user", "r"), turn("gemini", text, tokens=None)]
    out = built([GEMINI, *turns, turn("user", "s"), turn("gemini", "b")])
    assert trained(out) == {"a": ["q"], "b": ["q", "a", "r", text, "s"]}


def test_gemini_doubts_merged_replies_and_restarted_files(built):
    calls = [ran(f"c{at}", "ok", timestamp=f"2026-01-01T00:0{at}:00Z") for at in range(2)]
    first = [turn("user", "q"), turn("gemini", "merged", toolCalls=calls), turn("gemini", "a")]
    later = {"startTime": "2026-01-02T00:00:00Z", "messages": [turn("user", "r"), turn("gemini", "b")]}
    files = {"1.json": [GEMINI | {"messages": first}], "1.jsonl": [GEMINI, *first], "2.json": [GEMINI | later]}
    assert trained(built(files)).keys() == {"a"}


def events(*listed):
    return [
        {"id": at, "timestamp": "2026-01-01T00:00:00", "source": "agent"} | event for at, event in enumerate(listed)
    ]


def message(text, source="user"):
    return {"source": source, "action": "message", "args": {"content": text}}


def acts(text, *calls, kind="run", code=0):
    made = [
        {"id": call, "function": {"name": "finish" if kind == "finish" else "bash", "arguments": "{}"}}
        for call in calls
    ]
    completion = {"id": text, "choices": [{"message": {"content": text, "tool_calls": made}}]}
    for call in calls:
        metadata = {"tool_call_id": call, "model_response": completion | {"usage": {"prompt_tokens": 5}}}
        yield {"action": kind, "args": {}, "tool_call_metadata": metadata}
        if kind == "run":
            extras = {"metadata": {"exit_code": code}}
            yield {"observation": "run", "content": call, "extras": extras, "tool_call_metadata": metadata}


def test_openhands_counts_a_response_once_and_condenses(built):
    condensation = {"forgotten_events_start_id": 1, "forgotten_events_end_id": 4, "summary": "SUM", "summary_offset": 1}
    out = built(
        events(
            message("q"),
            *acts("a", "c1", "c2", code=1),
            *acts("done", "c3", kind="finish"),
            message("more"),
            message("b", "agent"),
            {"action": "condensation", "args": condensation},
            message("r"),
            message("c", "agent"),
        )
    )
    results = [f"{call}\n[Command finished with exit code 1]" for call in ("c1", "c2")]
    assert trained(out) == {
        "a": ["q"],
        "done": ["q", "a", *results],
        "b": ["q", "a", *results, "done", "more"],
        "c": ["q", "SUM", "done", "more", "b", "r"],
    }
    assert signals(out, "input_tokens", "nonzero_calls") == [(10, 2)]


def test_openhands_rows_are_rollouts_of_their_instance(built):
    def row(text, **fields):
        return {"instance_id": "bug-1", "history": events(message("q"), *acts(text, "c", kind="finish")), **fields}

    old = events(message("q"), {"action": "run", "args": {"command": "ls", "thought": "parsed"}})
    rows = [
        row("a", report={"resolved": True}),
        row("b", error="Agent reached maximum iteration"),
        row("c", error="Boom"),
    ]
    out = built([*rows, {"instance_id": "bug-1", "history": old}])
    assert signals(out, "reward", "ok", "submitted")[:3] == [(1, True, True), (None, True, True), (None, False, True)]
    assert trained(out).keys() == {"a", "b"} and len(set(signals(out, "group_id"))) == 1


def test_an_event_that_a_row_of_openhands_holds_twice_is_read_once(built):
    history = events(message("q"), *acts("a", "c", kind="finish"))
    out = built([{"instance_id": "bug-1", "history": [history[0], *history]}])
    assert [row["content"] for row in table(out, "messages") if row["role"] == "user"] == ["q"]


def sdk_events():
    def action(call):
        made = {"id": call, "name": "terminal", "arguments": "{}"}
        return {"kind": "ActionEvent", "thought": [{"text": "a"}], "tool_call": made, "llm_response_id": "r1"}

    def says(role, text, **fields):
        logged = {"role": role, "content": [{"type": "text", "text": text}]}
        return {
            "kind": "MessageEvent",
            "source": "user" if role == "user" else "agent",
            "llm_message": logged,
            **fields,
        }

    seen = {"content": [{"text": "out"}], "command": "ls", "exit_code": 0, "metadata": {"exit_code": 0}}
    listed = events(
        {"kind": "SystemPromptEvent", "system_prompt": {"text": "s"}, "tools": [{"kind": "TerminalTool"}]},
        says("user", "q"),
        action("c1"),
        action("c2"),
        {"kind": "ObservationEvent", "tool_call_id": "c1", "observation": seen},
        says("user", "hurry"),
        {"kind": "UserRejectObservation", "tool_call_id": "c2", "rejection_reason": "no"},
        says("assistant", "b", llm_response_id="r2"),
        {"kind": "Condensation", "forgotten_event_ids": ["2", "3", "4", "6"], "summary": "SUM"},
        says("user", "r"),
        says("assistant", "c"),
    )
    return {f"c/events/event-{event['id']:05}-x.json": [event | {"id": str(event["id"])}] for event in listed}


def test_a_folder_of_sdk_events_is_one_session(built):
    usage = {"token_usages": [{"response_id": "r2", "prompt_tokens": 7}]}
    state = {"c/base_state.json": [{"id": "c", "stats": {"usage_to_metrics": {"agent": usage}}}]}
    out = built(sdk_events() | state, mask="none")
    assert trained(out) == {
        "a": ["s", "q"],
        "b": ["s", "q", "a", "out\n[Command finished with exit code 0]", "Action rejected: no", "hurry"],
        "c": ["s", "q", "SUM", "hurry", "b", "r"],
    }
    assert signals(out, "logged_id", "input_tokens", "refused_calls", "tools") == [("c", 7, 1, None)]


def test_a_damaged_sdk_event_is_rejected_and_ends_training(built, tmp_path):
    files = sdk_events()
    damaged = tmp_path / "logs/c/events/event-00009-x.json"
    damaged.parent.mkdir(parents=True)
    damaged.write_text(json.dumps(files.pop("c/events/event-00009-x.json")[0])[:30])
    out = built(files, mask="none")
    assert trained(out).keys() == {"a", "b"} and len(table(out, "rejects")) == 1


@pytest.mark.parametrize(("code", "nonzero"), [("0", 0), (0.0, 0), ("2", 1)])
def test_an_exit_code_may_be_spelled_otherwise(built, code, nonzero):
    out = built(events(message("q"), *acts("a", "c", code=code), message("b", "agent")))
    assert signals(out, "nonzero_calls") == [(nonzero,)] and trained(out)["b"][-1].endswith(f"code {int(code)}]")


def test_a_message_in_an_entry_of_an_unknown_type_is_not_passed_over(built):
    odd = said("user", "r", entry={"type": "whisper"})
    out = built(pi(said("user", "q"), said("assistant", "a"), odd, said("assistant", "b")))
    assert trained(out).keys() == {"a"} and "'whisper'" in table(out, "rejects")[0]["reason"]


def test_pi_follows_its_system_messages(built):
    def system(**fields):
        return {"type": "message", "message": {"role": "system", "content": "", **fields}}

    out = built(
        pi(
            system(sections={"role": "You code.", "cwd": "/a"}, toolsAdded=[{"name": "read"}, {"name": "bash"}]),
            said("user", "q"),
            said("assistant", "a"),
            system(sections={"role": "ABANDONED"}),
            system(sections={"cwd": "/b"}, toolsRemoved=[{"name": "bash"}]) | {"parentId": "e2"},
            said("user", "r"),
            said("assistant", "b"),
        )
    )
    assert trained(out) == {"a": ["You code.\n\n/a", "q"], "b": ["You code.\n\n/b", "q", "a", "r"]}
    assert [[tool["function"]["name"] for tool in row["tools"]] for row in view(out, "sft")] == [
        ["read", "bash"],
        ["read"],
    ]


def test_pi_edits_its_context_and_doubts_a_call_at_the_limit(built):
    out = built(
        pi(
            said("user", "q"),
            said("assistant", "a", "c1", stop="toolUse"),
            said("toolResult", "long", toolCallId="c1"),
            said("assistant", "cut", "c2", stop="length"),
            {"type": "context_edit", "targetId": "e3", "replacement": None},
            {"type": "context_edit", "targetId": "e2", "replacement": {"content": "short"}},
            said("assistant", "b"),
        )
    )
    assert trained(out) == {"a": ["q"], "b": ["q", "a", "short"]}


def test_opencode_reads_a_logged_system_prompt_and_no_text_of_its_own(built):
    own = {"type": "text", "text": "Reminder", "synthetic": True}
    out = built(
        {
            "old.json": opencode(asks("q"), answers("a", system=["One.", "Two."]), asks("r"), answers("b", own)),
            "clean.json": opencode(asks("[redacted:text:prt_1]"), answers("[redacted:text:prt_2]"), session="ses_b"),
        }
    )
    assert trained(out) == {"a": ["One.\nTwo.", "q"]}


@pytest.mark.parametrize("order", [1, -1])
def test_gemini_reads_an_ending_from_its_notice(built, order):
    stopped = [turn("gemini", "half"), turn("info", "⚠️  Response stopped due to safety reasons.")][::order]
    cut = [turn("gemini", "long"), turn("info", "⚠️  Response truncated due to token limits.")][::order]
    out = built([GEMINI, turn("user", "q"), turn("gemini", "a"), turn("user", "r"), *stopped, turn("user", "s"), *cut])
    assert trained(out).keys() == {"a"} and signals(out, "truncated") == [(True,)]


def test_a_reply_to_a_result_that_is_not_logged_is_not_trained(built):
    call = turn("gemini", "a", toolCalls=[ran("c", "", result=None)])
    assert trained(built([GEMINI, turn("user", "q"), call, turn("gemini", "It has two files.")])) == {"a": ["q"]}


def test_openhands_adds_what_it_recalled_and_counts_an_event_once(built):
    recall = {"observation": "recall", "content": "", "extras": {"microagent_knowledge": [{"content": "Use tabs."}]}}
    listed = events(message("q"), recall, message("a", "agent"))
    assert trained(built([*listed, listed[-1]])) == {"a": ["q", "<EXTRA_INFO>\nUse tabs.\n</EXTRA_INFO>"]}


def test_an_error_between_the_calls_of_an_sdk_reply_does_not_split_it(built):
    _, asked, first, second, seen, *_ = (event for (event,) in sdk_events().values())
    error = {"id": "e", "source": "agent", "kind": "AgentErrorEvent", "tool_call_id": "c1", "error": "no such tool"}
    out = built([asked, first, error, second | {"thought": []}, seen | {"tool_call_id": "c2"}])
    ((reply, *_),) = (row["completion"] for row in view(out, "sft"))
    assert [call["id"] for call in reply["tool_calls"]] == ["c1", "c2"] and signals(out, "replies") == [(1,)]


def test_a_session_that_ends_on_a_rewind_is_one_row(built):
    def undone(n):
        kept = [turn("user", f"q{n}"), turn("gemini", f"a{n}")]
        return [*kept, turn("user", f"r{n}"), turn("gemini", f"b{n}"), {"$rewindTo": f"r{n}"}]

    (row,) = view(built([GEMINI, *undone(0), *undone(1), *undone(2)]), "sft")
    assert [each["content"] for each in row["completion"]] == ["a0", "q1", "a1", "q2", "a2"]
