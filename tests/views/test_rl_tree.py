"""The rl-tree view holds what the rows of rl hold, with each prefix once, and `collate` batches both alike."""

import random

import numpy as np
import pytest
from support import SAMPLES, build, episode, manifest, needs_module, node, view, write_jsonl

import tracemill

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PER_TOKEN = ("logprobs", "reference_logprobs", "trainer_logprobs", "entropies")


def user(text):
    return {"role": "user", "content": text}


def record_dropped_thoughts(run, turns=4, thought=3, reward=1.0):
    """Records a rollout whose template drops each reply's thought from later prompts."""
    with run.rollout(task="t", phase="train", model="m") as rollout:
        messages, prompt = [user("q")], list(range(100, 130))
        for turn in range(turns):
            ids = [*range(500, 500 + thought), 10 + turn]
            rollout.turn(
                messages, f"<think>t</think>{turn}", prompt_ids=prompt, token_ids=ids, logprobs=[-1] * len(ids)
            )
            messages = [*messages, {"role": "assistant", "content": str(turn)}, user("more")]
            prompt = [*prompt, 10 + turn, 2]
        rollout.reward(reward)


def record_random_forks(run, chance):
    """Records turns that go on from any earlier one, with few distinct ids, so that many begin alike."""

    def ids():
        return chance.choices([1, 2], k=chance.randint(1, 4))

    with run.rollout(task="t") as rollout:
        contexts = [([], [])]
        for turn in range(chance.randint(1, 8)):
            messages, prompt = chance.choice(contexts)
            if chance.random() < 0.3:
                prompt = prompt[: chance.randint(0, len(prompt))]
            messages, prompt, sampled = [*messages, user(f"q{turn}")], [*prompt, *ids()], ids()
            streams = {name: np.float32([-chance.random() for _ in sampled]) for name in PER_TOKEN}
            rollout.turn(messages, f"a{turn}", prompt_ids=prompt, token_ids=sampled, **streams)
            contexts.append(([*messages, {"role": "assistant", "content": f"a{turn}"}], [*prompt, *sampled]))
        rollout.reward(chance.random())


def path(row, at):
    parents = row.get("parents") or range(-1, len(row["input_ids"]))
    return [*path(row, parents[at]), at] if at >= 0 else []


def listed(cell, field, at):
    start = sum(cell["counts"][:at])
    return cell[field][start : start + cell["counts"][at]]


def trained_tokens(rows):
    """Returns each trained token with its context and all its values."""
    found = []
    for row in rows:
        for at in np.flatnonzero(row["loss_mask"]):
            values = [row[name] and row[name][at] for name in (*PER_TOKEN, "advantages")]
            values += [(each["name"], each["values"][at]) for each in row["loss_weights"] or () if each["values"][at]]
            if top := row["top_logprobs"]:
                values += [listed(top, "ids", at), listed(top, "logprobs", at)]
            if allowed := row["sampling_mask"]:
                values.append(listed(allowed, "ids", at))
            if routing := row["routed_experts"]:
                values.append(np.frombuffer(routing["data"], routing["dtype"]).reshape(routing["shape"])[at].tolist())
            context = [row["input_ids"][place] for place in path(row, at)]
            found.append(repr((row["trace_id"], row["advantage"], context, values)))
    return sorted(found)


def both_views(logs, out):
    build(logs, out, views=["rl", "rl-tree"], workers=1)
    return view(out, "rl"), view(out, "rl-tree")


def test_random_trees_train_what_their_flat_rows_train(tmp_path):
    chance = random.Random(29)
    with tracemill.Recorder(tmp_path / "run") as run:
        for _ in range(150):
            record_random_forks(run, chance)
    flat, trees = both_views(tmp_path / "run", tmp_path / "out")
    assert len(trees) == 150 < len(flat)
    assert trained_tokens(trees) == trained_tokens(flat)
    for tree in trees:
        ids, ends = tree["input_ids"], tree["subtree_end"]
        for at in range(len(ids)):
            assert path(tree, at) == [earlier for earlier in range(at + 1) if at < ends[earlier]]
            assert tree["position_ids"][at] == len(path(tree, at)) - 1
        # Equal siblings stay apart only if both are in the loss.
        siblings = list(zip(tree["parents"], ids, strict=True))
        assert all(tree["loss_mask"][at] for at, sibling in enumerate(siblings) if siblings.count(sibling) > 1)


def test_every_array_of_a_logged_run_is_carried_over(tmp_path):
    flat, trees = both_views(SAMPLES / "verifiers", tmp_path / "out")
    assert all(any(tree[name] for tree in trees) for name in ("routed_experts", "top_logprobs", "sampling_mask"))
    assert trained_tokens(trees) == trained_tokens(flat)


def test_a_build_names_the_view_when_rl_repeats_itself(tmp_path):
    with tracemill.Recorder(tmp_path / "run") as run:
        record_dropped_thoughts(run, turns=10)
    (warning,) = manifest(build(tmp_path / "run", tmp_path / "flat", views=["rl"]))["warnings"]
    assert "--view rl-tree" in warning
    flat, (tree,) = both_views(tmp_path / "run", tmp_path / "out")
    assert manifest(tmp_path / "out")["warnings"] == []
    assert (sum(row["num_tokens"] for row in flat), tree["num_tokens"]) == (430, 88)
    assert {(row["phase"], row["model"]) for row in [*flat, tree]} == {("train", "m")}


def test_a_release_leaves_out_a_tree_with_a_secret_on_any_branch(tmp_path):
    needs_module("kingfisher_sdk")
    with tracemill.Recorder(tmp_path / "run") as run:
        record_dropped_thoughts(run)
        with run.rollout(task="t") as rollout:
            rollout.turn([user("q")], "fine", prompt_ids=[1], token_ids=[2])
            rollout.turn([user("q")], "export DB_PASSWORD=Walnut_harbor81", prompt_ids=[1], token_ids=[3])
            rollout.reward(0)
    out = build(tmp_path / "run", tmp_path / "out", views=["rl-tree"])
    settings = {"license": "mit", "key_file": tmp_path / "key", "workers": 1}
    with pytest.warns(UserWarning, match="rl-tree"):
        tracemill.release.release(out, tmp_path / "public", no_redact="tokens", **settings)
    assert [row["reward"] for row in view(tmp_path / "public", "rl-tree")] == [1]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("tree")
    with tracemill.Recorder(home / "run") as run:
        record_dropped_thoughts(run, turns=3, reward=1)
        record_dropped_thoughts(run, turns=1, thought=1, reward=0)
    return tracemill.open(build(home / "run", home / "out", views=["rl", "rl-tree"]))


def test_a_tree_row_gives_the_logprobs_and_gradients_of_its_flat_rows(built):
    torch, transformers = needs_module("torch"), needs_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def step(name):
        batch = tracemill.collate(built.view(name).collect())
        rows, places = batch["loss_mask"].nonzero(as_tuple=True)
        logits = model(**batch).logits[rows, batch["logit_index"][rows, places]]
        logprobs = -torch.nn.functional.cross_entropy(logits, batch["input_ids"][rows, places], reduction="none")
        loss = (batch["advantages"][rows, places] * logprobs).sum()
        return logprobs.detach().sort().values, torch.autograd.grad(loss, list(model.parameters()))

    flat, flat_gradients = step("rl")
    for attention in ("sdpa", "eager"):
        model.set_attn_implementation(attention)
        tree, gradients = step("rl-tree")
        assert len(tree) == 14 and torch.allclose(tree, flat, atol=1e-3)
        assert all((a - b).norm() < 1e-3 * b.norm() for a, b in zip(gradients, flat_gradients, strict=True))


@pytest.mark.parametrize("name", ["rl", "rl-tree"])
def test_frames_and_dicts_give_the_same_padded_batch(built, name):
    needs_module("torch")
    rows = built.view(name).collect().sort("reward")
    batch, of_dicts = tracemill.collate(rows, pad_id=7), tracemill.collate(rows.iter_rows(named=True), pad_id=7)
    assert batch.keys() == of_dicts.keys() and all(batch[key].equal(of_dicts[key]) for key in batch)
    assert set(batch["input_ids"][0, 32:].tolist()) == {7} and not batch["loss_mask"][0, 32:].any()
    assert batch["advantages"][0, 29:33].tolist() == [0, -0.5, -0.5, 0]
    assert "entropies" not in batch


@pytest.mark.parametrize("name", ["rl", "rl-tree"])
def test_a_batch_has_the_recorded_weights_and_advantages(tmp_path, name):
    needs_module("torch")
    weighted = [node("user", "q", loss_weights={"ce": [0.5]}), node("assistant", "ab", 0, advantages=[1, -1])]
    plain = [node("user", "r"), node("assistant", "c", 0, advantages=[2])]
    logs = write_jsonl(tmp_path / "a.jsonl", [episode("a", nodes=weighted), episode("b", nodes=plain)])
    rows = tracemill.open(build(logs, tmp_path / "out", views=[name], advantage="recorded")).view(name)
    for given in (rows, rows.collect().to_pandas().to_dict("records")):
        batch = tracemill.collate(given)
        assert batch["advantages"].tolist() == [[0, 1, -1], [0, 2, 0]]
        assert batch["loss_weights/ce"].tolist() == [[0.5, 0, 0], [0, 0, 0]]


def test_other_rows_are_refused_by_name():
    needs_module("torch")
    with pytest.raises(tracemill.UsageError, match="rl or rl-tree"):
        tracemill.collate([{"prompt": []}])
