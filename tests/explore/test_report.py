import base64
import html
import os
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from support import SAMPLES, build, episode, needs_module, needs_program, node, run_here, write_jsonl

import tracemill
from tracemill.folder import manifest, shards

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SCRIPT = "<script>document.title='ran'</script>"
ODD_LABEL = "$\\x$ 漢<b>\x1b\uffff"


@pytest.fixture(autouse=True)
def _plotting():
    needs_module("matplotlib")
    needs_module("jinja2")


def report(folder):
    from tracemill.explore.report import report_html

    return report_html(tracemill.open(folder))


def report_on(tmp_path, episodes, **options):
    return report(build(write_jsonl(tmp_path / "logs/traces.jsonl", episodes), tmp_path / "out", **options))


def plots(page):
    """Each plot's title and the text in it. A browser shows an image only if it is well-formed."""
    found = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)">', page)
    images = [(title, ElementTree.fromstring(base64.b64decode(data))) for title, data in found]
    return [(title, [text.text for text in image.findall(".//{*}text")]) for title, image in images]


def text_of(page):
    return " ".join(html.unescape(re.sub("<.*?>", " ", page, flags=re.S)).split())


def write_ideas(folder, ideas, **meta):
    nodes = {"ROOT": {"id": "ROOT"}} | {idea["id"]: {"parent_id": "ROOT", **idea} for idea in ideas}
    write_jsonl(folder / ".coordinator/idea_tree.json", [{"root_id": "ROOT", "meta": meta, "nodes": nodes}])


def chromium(page, tmp_path):
    """The page's DOM once loaded, and a picture of it. No name resolves, so the browser reaches only loopback."""
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1280,2400 --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    picture = tmp_path / "page.png"
    command = [
        needs_program("chromium"),
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--screenshot={picture}",
        page.as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True)
    return done.stdout, (needs_module("matplotlib.image").imread(picture)[..., :3] * 255).round()


def test_the_command_writes_a_page_that_chromium_draws(built_samples, tmp_path):
    done = run_here("tracemill", "report", built_samples, "-o", page := tmp_path / "report.html")
    assert done.stderr.endswith(f"Wrote {page}\n") and "Warning" not in done.stderr
    dom, picture = chromium(page, tmp_path)
    drawn, counts = dict(plots(dom)), tracemill.open(built_samples).manifest["counts"]
    main = "Idea tree,Best score so far,Improvement per token spent,Reward by group,Logprobs,Expert load"
    assert {
        *main.split(","),
        "Tokens out per trace",
        "Elapsed, by run",
        "Summed, by phase",
        "Summed, by worker count",
    } <= drawn.keys()
    assert f"{counts['records']:,} records read" in text_of(dom)
    assert 'class="turn trained"' in dom and str(built_samples.parent) not in dom
    # Only a plot has this orange, of an idea that lost to the baseline.
    assert (picture == (0xD9, 0x77, 0x2B)).all(axis=-1).sum() > 100


def test_logged_text_stays_text_and_the_policy_stops_the_rest(tmp_path):
    logs, requests = tmp_path / "logs", []
    call = {"id": "c", "name": SCRIPT, "arguments": SCRIPT}
    reply = node("assistant", SCRIPT + "\u202e", 0, message={"reasoning_content": SCRIPT, "tool_calls": [call]})
    logged = episode(f'">{SCRIPT}', nodes=[node("user", SCRIPT), reply])
    with write_jsonl(logs / '"><img src=x>/traces.jsonl', [logged]).open("a") as file:
        file.write(SCRIPT + "\n")
    write_ideas(logs / "session", [{"id": ODD_LABEL, "score": 1}], baseline_score=0)
    (logs / "walltime.csv").write_text(f"scope,side,wall_seconds\n{ODD_LABEL},{ODD_LABEL},2\n")
    (logs / "wide.csv").write_text(f"scope,side,parallel_workers,wall_seconds\nevaluation,{'漢' * 40},128,1\n")
    page = report(build(logs, tmp_path / "<i>out"))
    assert not re.search("<script|<img src=x|<i>out|\u202e|\x1b", page)
    drawn = dict(plots(page))
    assert all(
        "$\\x$ 漢<b>\\x1b\ufffd" in drawn[title] for title in ("Idea tree", "Summed, by phase", "Summed, by side")
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        live = f'{SCRIPT}<img src="http://127.0.0.1:{server.server_port}/pixel">'
        (tmp_path / "report.html").write_text(page.replace("</main>", f"{live}</main>"))
        try:
            dom, _ = chromium(tmp_path / "report.html", tmp_path)
        finally:
            server.shutdown()
    assert "tracemill report</title>" in dom and not requests
    assert dom.count("<script") == 1 and text_of(dom).count(SCRIPT) >= 7


def test_counts_and_marks_follow_the_filters(tmp_path):
    episodes = [episode("good", "q", "kept reply"), episode("bad", "q", "poor reply", reward=0), {"traces": 3}]
    page = report_on(tmp_path, episodes, min_reward=0.5, views=["sft"])
    text = text_of(page)
    assert "3 records read Stored 2 Rejected 1" in text
    assert "1 rows in sft Traces kept 1 Traces left out 1" in text
    assert re.search(r'traces.jsonl 3 .* \{"traces": 3\}', text)
    assert "assistant trained kept reply" in text and "assistant left out of sft: --min-reward poor reply" in text
    assert page.count('class="turn trained"') == 1


def test_nested_time_is_not_counted_twice(tmp_path):
    rows = ["evaluation,prey,4,10", "evaluation,prey,4,20", "generation,prey,4,31", "generation,prey,,5"]
    (tmp_path / "walltime.csv").write_text("\n".join(["scope,side,parallel_workers,wall_seconds", *rows]))
    drawn = dict(plots(report(build(tmp_path / "walltime.csv", tmp_path / "out"))))
    assert drawn == {
        "Summed, by phase": ["generation", "evaluation", "36.0 s", "30.0 s"],
        "Summed, by side": ["prey", "36.0 s"],
        "Summed, by worker count": ["4 workers", "not recorded", "31.0 s", "5.0 s"],
        "Mean evaluation": ["prey, 4 workers", "15.0 s"],
    }


def test_the_best_score_starts_from_the_baseline_and_respects_the_direction():
    from tracemill.explore.plots.ideas import best_scores

    ideas = pl.DataFrame({"reward": [None, -6.0, -3.0, None, -4.0]})
    assert best_scores(ideas, 5.0, "minimize").to_list() == [5, 5, 3, 3, 3]
    assert best_scores(ideas, None, "maximize").to_list() == [None, -6, -3, -3, -3]


def test_a_tree_puts_each_idea_below_its_parent_and_none_on_another():
    from tracemill.explore.plots.ideas import tree_places

    for seed in range(50):
        chance = random.Random(seed)
        parents = {str(n): str(chance.randrange(-1, n)) for n in range(chance.randrange(30))}
        places = tree_places(parents | {"circle": "circle"})
        assert len(set(places.values())) == len(parents) + 1
        assert all(places[idea][1] == places.get(parent, places[None])[1] + 1 for idea, parent in parents.items())


def test_tokens_are_counted_from_usable_traces_of_the_run(tmp_path):
    from tracemill.explore.runs import sample_tokens

    reply = node("assistant", "ab", 0, routed_experts=[[[0, 1], [2, 2]], [[0, 3], [2, -1]]], logprobs=[-9999, None])
    nodes = [node("user", "q"), reply]
    source = write_jsonl(tmp_path / "traces.jsonl", [episode("x", nodes=nodes, ok=False), episode("a", nodes=nodes)])
    data = tracemill.open(build(source, tmp_path / "out"))
    all_shards = shards.shards_in(manifest.files_of(data.folder, data.manifest))
    own, other = sample_tokens(all_shards, [data.runs.collect()["run_id"].item(), "other"]).values()
    np.testing.assert_array_equal(own.expert_load(), [[0.5, 0.25, 0, 0.25], [0, 0, 1, 0]])
    assert (own.traces, own.logprobs[0], own.logprobs.sum()) == (1, 1, 1)
    assert (other.traces, other.expert_load().size) == (0, 0)


@pytest.mark.parametrize(
    ("episodes", "options", "words"),
    [
        ([episode("a", reward=None)], {"views": ["none"]}, "Green turns could be trained"),
        ([episode("a", ok=False)], {}, "left out of sft: it failed"),
        ([episode("a") | {"traces": []}], {}, "The logs hold no traces"),
        ([episode("a", reward=1.7e308), episode("b", reward=-1.7e308), episode("c")], {}, "usable 3 · scored 1"),
    ],
)
def test_odd_datasets_have_a_report(tmp_path, episodes, options, words):
    assert words in text_of(report_on(tmp_path, episodes, **options))


def test_ideas_without_scores_or_messages_have_a_tree(tmp_path):
    write_ideas(tmp_path / "session", [{"id": "1"}, {"id": "2", "parent_id": "2"}])
    drawn = dict(plots(report(build(tmp_path / "session", tmp_path / "out"))))
    assert drawn["Idea tree"] == ["1"] and "Best score so far" not in drawn


def test_a_release_without_tables_has_its_counts(views_only):
    text = text_of(report(views_only))
    assert "2 records read" in text and "2 rows in sft" in text
    assert "Files read" not in text and "Rejects" not in text


def test_a_release_with_tables_has_plots_and_conversations(release_with_tables):
    page = report(release_with_tables)
    assert "Reward by group" in dict(plots(page)) and page.count('class="turn trained"') == 2


def test_the_page_stays_small_and_the_same(tmp_path):
    logs, chance = tmp_path / "logs", random.Random(0)
    write_jsonl(logs / "many/traces.jsonl", (episode(n, reward=chance.random(), task=f"t{n // 2}") for n in range(900)))
    long = [node(("user", "assistant")[n % 2], "x", n - 1 if n else None) for n in range(200)]
    for each in long:
        each["message"]["content"] = "long " * 2000
    with write_jsonl(logs / "long/traces.jsonl", [episode("long", nodes=long)]).open("a") as file:
        file.write(("broken " * 500 + "\n") * 300)
    write_ideas(logs / "session", [{"id": str(n), "score": chance.random()} for n in range(2000)], baseline_score=0.5)
    for seed in range(60):
        (logs / f"seed-{seed}").mkdir()
        (logs / f"seed-{seed}/walltime.csv").write_text(f"scope,side,wall_seconds\nphase {seed},side {seed},1\n")
    page = report(build(logs, tmp_path / "out", workers=1))
    assert len(page) < 600_000
    for words in ("The first 20 of 300", "The largest 50 of 63", "200 of 2,000 are drawn", "The first 10 of 60"):
        assert words in text_of(page)
    assert report(tmp_path / "out") == page


def test_a_long_conversation_is_cut(tmp_path):
    text = text_of(report_on(tmp_path, [episode("long", *["word " * 800] * 40)]))
    assert "Turns not shown: 26" in text and text.count("1,000 more characters") == 14


def test_a_missing_extra_or_folder_is_explained(tmp_path):
    program = "import sys; sys.modules['matplotlib'] = None; from tracemill.cli import tracemill; tracemill()"
    arguments = ["report", SAMPLES, "-o", tmp_path / "report.html"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and "pip install '.[notebooks]'" in done.stderr
    assert "not a built folder" in run_here("tracemill", *arguments, status=1).stderr
    assert not list(tmp_path.iterdir())
