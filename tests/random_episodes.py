"""Seeded verifiers episodes. Most are ordinary, and the others differ in one or two of the ways that logs do."""

from support import episode, node

TEXTS = [
    "",
    " ",
    "<image>",
    "redacted-by-litellm",
    "[Request interrupted by user]",
    'é"\\\n\0\u2028',
    "<think>a</think> b",
]
TEXTS += ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "Exit code: 2", "\ud800"]
TOOLS = [{"name": "search", "parameters": {"type": "object"}}]
MESSAGE_FIELDS = {
    "content": [*TEXTS, None, [{"type": "text", "text": "part"}], [{"type": "image_url", "image_url": {"url": "u"}}]],
    "reasoning_content": ["", "because", "redacted-by-litellm"],
    "tool_calls": [[], [{"id": "c", "name": "search", "arguments": '{"p": 0.7}'}], [{"name": "submit"}]],
    "tool_call_id": ["", "c"],
    "name": ["", "search"],
    "refusal": [None, "no"],
}
CALL_FIELDS = {
    "finish_reason": ["stop", "length", "content_filter", "novel"],
    "usage": [{"prompt_tokens": 9, "completion_tokens": 2}, {"completion_tokens": 3.0, "cost": 1}],
    "sampling": [{"temperature": 0.7}],
    "time": [{"start": 1.0, "end": 2.5}],
    "node": [None],
}
TRACE_FIELDS = {
    "tools": [TOOLS, []],
    "ok": [False, None],
    "rewards": [{}, None, {"a": 1, "b": {"score": 0.5, "weight": 2}}],
    "stop_condition": ["max_turns", "agent_completed"],
    "info": [{"advantage": 0.5}, {"advantage": 0}],
    "metrics": [{"turns": 2}],
    "timing": [{"start": 1.0, "generation": {"start": 1.0, "end": 2.0}}],
    "dropped": ["stale"],
    "kind": ["eval"],
    "calls": [[]],
    "id": [None],
}
EPISODE_FIELDS = {
    "group": [{"id": "g"}, 7],
    "run": [{"id": "r", "step": 3}],
    "ok": [False],
    "traces": [[]],
    "id": [None],
}


def random_episodes(rng, count, oddness=0.015):
    def vary(holder, fields):
        holder |= {name: rng.choice(values) for name, values in fields.items() if rng.random() < oddness}

    for number in range(count):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 3) + ["user"] * (number % 9 == 0)
        roles = [rng.choice(["assistant", "user", "tool"]) if rng.random() < 2 * oddness else role for role in roles]
        nodes = [node(role, f"text {rng.randrange(10**6)}", at - 1 if at else None) for at, role in enumerate(roles)]
        absent = rng.choice([(), (), ("logprobs",), ("token_ids", "mask", "logprobs")])
        for at, each in enumerate(nodes):
            each["logprobs"] = [-rng.random() for _ in each["logprobs"]]
            vary(each["message"], MESSAGE_FIELDS)
            vary(each, {name: values for name, values in _node_fields(rng, at, each).items() if rng.random() < 0.5})
            nodes[at] = {name: value for name, value in each.items() if name not in absent}
        made = episode(number, nodes=nodes, reward=rng.choice([0, 0.5, 1]), task=f"task {number // 4}")
        for call in made["traces"][0]["calls"]:
            vary(call, CALL_FIELDS)
            vary(call, CALL_FIELDS)
        vary(made["traces"][0], TRACE_FIELDS)
        if rng.random() < oddness:
            made["traces"][0] |= {"nodes": [], "calls": []}
        if rng.random() < oddness:
            made["traces"].append(made["traces"][0] | {"id": f"second of {number}"})
        bare = made["traces"][0]
        vary(made, EPISODE_FIELDS)
        yield bare if rng.random() < oddness else made


def _node_fields(rng, at, logged):
    tokens, values = len(logged["token_ids"]), [0.25] * len(logged["logprobs"])
    return {
        "parent": [None, rng.randrange(at) if at else None],
        "sampled": [False],
        "mask": [[False] * tokens, [True] * tokens, logged["mask"][1:]],
        "token_ids": [[], None],
        "logprobs": [[], [-1.0]],
        "advantages": [values],
        "entropies": [values],
        "is_content": [[True] * tokens],
        "loss_weights": [{"ce": [1.0] * tokens}],
        "top_logprobs": [{"ids": [1] * len(values), "logprobs": values, "counts": [1] * len(values)}],
        "semantic_parents": [[], [{"type": "compaction_attempt", "node": 0}]],
        "tools": [TOOLS],
        "timestamp": [1.5, "2"],
    }


WRONG = [None, True, -1, 2**70, 0.5, "", "text", [], [None], ["text"], [2**40], {}, {"a": 1}]


def damage(rng, value):
    """Put a wrong value in some place within."""
    key = rng.choice(list(value) if type(value) is dict else range(len(value)))
    goes_deeper = type(value[key]) in (dict, list) and value[key] and rng.random() < 0.85
    value[key] = damage(rng, value[key].copy()) if goes_deeper else rng.choice(WRONG)
    return value
