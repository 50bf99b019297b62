"""The tree builder, against a plain model of what each reply saw."""

import random

import numpy as np
import pytest

from tracemill.adapters import Message
from tracemill.adapters import tree as tree_module
from tracemill.adapters.tree import Opening, Tree


def path_to(tree, node):
    path = []
    while node is not None:
        path.append(tree.messages[node])
        node = path[-1].parent
    return path[::-1]


@pytest.mark.parametrize("seed", range(20))
def test_each_reply_follows_what_the_model_saw(seed):
    rng = random.Random(seed)
    tree, texts, ids = Tree(), [], []
    moments, expected = [(None, [], [])], {}
    for _ in range(150):
        step, word = rng.random(), rng.choice("ab")
        if step < 0.3:
            tree.add([Message(role="user", content=word)])
            texts, ids = [*texts, word], [*ids, ord(word)]
        elif step < 0.7:
            completion = [rng.randrange(2)]
            # Sometimes the same messages are tokenized otherwise.
            ids = [9, *ids] if rng.random() < 0.1 else ids
            reply = Message(role="assistant", content=word)
            node = tree.reply([reply], np.array(ids, np.int32), np.array(completion, np.int32))
            texts, ids = [*texts, word], ids + completion
            expected[node] = tree.opening, texts, ids
        elif step < 0.85:
            context, texts, ids = rng.choice(moments)
            tree.rewind(context)
        else:
            tree.rewrite(
                [Message(role="user", content=word)], Opening(rng.choice([None, "S"]), rng.choice([None, "T"]))
            )
            texts, ids = [word], [ord(word)]
        moments.append((tree.context, texts, ids))
    messages = tree.finish()
    assert {node for node, message in enumerate(messages) if message.sampled} == set(expected)
    for node, (opening, texts, ids) in expected.items():
        path = path_to(tree, node)
        assert [message.content for message in path] == [*filter(None, [opening.system]), *texts]
        assert [message.tools for message in path] == [opening.tools] + [None] * (len(path) - 1)
        assert np.concatenate([each.token_ids for each in path if each.token_ids is not None]).tolist() == ids


def test_a_repeated_history_is_stored_once():
    tree, history = Tree(), []
    for turn in range(5):
        history.append(Message(role="user", content=f"question {turn}"))
        tree.rewrite(history)
        history.append(Message(role="assistant", content=f"answer {turn}"))
        tree.reply(history[-1:])
    assert [message.parent for message in tree.finish()] == [None, *range(9)]


def test_what_leads_to_no_live_node_is_withdrawn():
    tree = Tree()
    tree.add([Message(role="user", content="question")])
    asked = tree.context
    tree.reply([Message(role="assistant", content="first try")])
    tree.add([Message(role="user", content="no")])
    tree.rewind(asked)
    kept = tree.reply([Message(role="assistant", content="second try")])
    assert [message.withdrawn for message in tree.finish([kept])] == [False, True, True, False]


def test_a_turn_costs_only_its_own_messages(monkeypatch):
    compared, identity = [], tree_module.identity
    monkeypatch.setattr(tree_module, "identity", lambda message: compared.append(message) or identity(message))
    tree, node = Tree(), None
    for turn in range(300):
        for attempt in range(2):
            tree.rewind(tree.context_at(node))
            tree.add([Message(role="user", content=str(turn))])
            last = tree.reply([Message(role="assistant", content=str(attempt))])
        node = last
    assert len(tree.messages) == 900 and len(compared) <= 900
