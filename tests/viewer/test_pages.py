"""What the viewer serves, and to whom."""

import functools
import html
import json
import re
from urllib.parse import urlencode, urlsplit

import pytest
from builds import wait_until
from support import SAMPLES, build, episode, needs_module, node, run_here, table, view, write_jsonl
from viewing import links, viewing, words

import tracemill
from tracemill.explore.tokens import recorded_stretches


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    views = ["sft", "rl", "kto", "preference", "ideation"]
    return build(SAMPLES, tmp_path_factory.mktemp("viewer") / "out", views=views, workers=1)


@pytest.fixture(scope="module")
def viewer(out):
    with viewing(out) as running:
        yield running.enter()


@functools.cache
def count(viewer, path):
    return int(re.search(r"<b>([\d,]+)</b> trace", viewer.page(f"{path}&count=1"))[1].replace(",", ""))


def test_every_bar_point_and_reason_leads_to_its_traces(viewer):
    page = viewer.page("/")
    assert "judge-fixed, all rollouts" in page and "pending" not in page.partition("<main")[2]
    reasons = re.findall(r'class="ranked" href="([^"]*)"><span>.*?</span><b>([\d,]+)', page)
    for link, number in reasons:
        found = count(viewer, html.unescape(link))
        assert found == int(number) if "reason=" in link else found > 0, link
    figures = re.findall("<figure.*?</figure>", page, re.DOTALL)
    assert len(reasons) > 20 and len(figures) > 30
    for figure in figures:
        link, label = re.findall(r'<a href="([^"]*)"[^>]*><title>(.*?)<', figure)[-1]
        if (link := html.unescape(link)).startswith("/traces"):
            stated, found = re.search(r": (\d+) trace", label), count(viewer, link)
            assert found == int(stated[1]) if stated else found > 0, link
        else:
            assert "<article" in viewer.page(link)


def test_an_idea_leads_to_its_turns(viewer):
    page = viewer.page("/ideas")
    idea = re.search(r'id="idea-2\.1".*?</article>', page, re.DOTALL)[0]
    proposed, *later = (viewer.page(link.replace("#", "&whole=1#")) for link in links(idea))
    assert "Label smoothing" in proposed and later and all("node_id 2.1" in words(turn) for turn in later)


def test_branches_show_each_turn_once_and_all_pages_of_a_trace_open(viewer, out):
    data = tracemill.open(out)
    trace = next(each for each in table(out, "traces") if each["reward"] and len(data.branches(each["trace_id"])) > 2)
    page = viewer.page(f"/trace?id={trace['trace_id']}")
    assert sorted(map(int, re.findall(r'<article id="n(\d+)"', page))) == list(range(trace["nodes"]))
    rows = data.view("sft").filter(trace_id=trace["trace_id"]).collect()
    marked = re.findall(r'<article id="n(\d+)" class="turn assistant trained"', page)
    assert sorted(map(int, marked)) == sorted(rows["nodes"].explode())
    assert "Rollout 2" in viewer.page(links(page, "/group")[0])
    for start, ways in (("/rows", 6), ("/tokens", 4)):
        found = set(links(viewer.page(links(page, start)[0]), start))
        assert len(found) == ways and all(map(viewer.page, found))


def test_wrong_requests_get_a_cause(viewer):
    for path, status, cause in [
        ("/traces?" + urlencode({"where": "rewrd > 1"}), 400, "rewrd"),
        ("/traces?search=/(/", 400, "no regular expression"),
        ("/traces?sort=rewrd", 400, "Did you mean 'reward'"),
        ("/traces?view=chat", 400, "has no view chat"),
        ("/traces?start=-1", 400, "address is not valid"),
        ("/traces?search=qzqzqz", 200, "No trace matches"),
        ("/trace?id=qzqzqz", 404, "No trace has an id"),
        ("/group?id=it's", 404, "No group has"),
        ("/image?id=../manifest.json", 404, "no such image"),
        ("/viewer.css/../../manifest.json", 404, "no such page"),
    ]:
        answer = viewer.ask(path)
        assert answer[0] == status and cause in words(answer[1]), path


def test_only_its_own_pages_with_the_secret_get_in(viewer, out):
    verdict = json.dumps({"subject": {"trace_id": "x", "verdict": None}, "verdict": "bad"}).encode()
    assert viewer.ask("/", Cookie="a=b")[0] == viewer.ask("/?secret=%C3%A9", Cookie="a=b")[0] == 403
    assert viewer.ask("/", Host="127.0.0.1.example")[0] == 421
    assert viewer.ask("/traces", **{"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"})[0] == 403
    for headers in ({}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert viewer.ask("/verdict", verdict, **headers)[0] == 403
    assert viewer.ask("/verdict", verdict.replace(b"bad", b"odd"), Origin=viewer.origin)[0] == 400
    assert not out.with_name("out.verdicts.jsonl").exists()


def test_the_command_names_what_stops_it(viewer, out, tmp_path):
    (broken := tmp_path / "broken.jsonl").write_text("{\n")
    # With a port that is taken, none of these can go on to serve.
    flags = "--no-browser", "--port", urlsplit(viewer.origin).port
    for arguments, status, cause in [
        ([tmp_path], 1, "not a built folder"),
        ([out], 1, "is in use"),
        ([out, "--verdicts", out / "v.jsonl"], 2, "lies in the built folder"),
        ([out, "--verdicts", broken], 1, "broken.jsonl, line 1"),
    ]:
        assert cause in run_here("tracemill", "view", *arguments, *flags, status=status).stderr


def test_a_verdict_from_a_stale_page_lands_on_the_text_that_it_showed(tmp_path):
    def built(*turns, **options):
        return build(write_jsonl(tmp_path / "a.jsonl", [episode("a", *turns)]), tmp_path / "out", workers=1, **options)

    # A file that was typed may lack its last line break.
    (file := tmp_path / "v.jsonl").write_text('{"trace_id": "trace-a", "verdict": "good"}')
    with viewing(built("q", "kept", "again", "seen"), "--verdicts", file) as viewer:
        subjects = re.findall('data-subject="([^"]*)"', viewer.enter().page("/trace?id=trace-a"))
        built("q", "kept", "again", "never seen", "more", "new")
        for subject in subjects[1:]:
            body = f'{{"subject": {html.unescape(subject)}, "verdict": "bad"}}'.encode()
            assert viewer.ask("/verdict", body, Origin=viewer.origin)[0] == 200
        assert re.findall('data-verdict="([^"]*)"', viewer.page("/trace?id=trace-a")) == ["good", "bad", "", ""]
        assert "on these lines: 3" in viewer.page("/verdicts")


def test_no_copy_is_trained_in_the_place_of_what_was_judged_bad(tmp_path):
    talks = [("q", "poor"), ("r", "weak", "again", "later")] * 2 + [("q", "fine")]
    logs = write_jsonl(tmp_path / "a.jsonl", [episode(at, *talk) for at, talk in enumerate(talks)])
    with viewing(out := build(logs, tmp_path / "out", dedup="exact", workers=1)) as viewer:
        for judged, copy, at in ((0, 2, 0), (3, 1, 1)):
            subject = re.findall('data-subject="([^"]*)"', viewer.enter().page(f"/trace?id=trace-{judged}"))[at]
            body = f'{{"subject": {html.unescape(subject)}, "verdict": "bad"}}'.encode()
            assert viewer.ask("/verdict", body, Origin=viewer.origin)[0] == 200
            assert re.findall('data-verdict="([^"]*)"', viewer.page(f"/trace?id=trace-{copy}"))[at] == "bad"
    build(logs, out, dedup="exact", verdicts=tmp_path / "out.verdicts.jsonl", workers=1)
    assert [turn["content"] for row in view(out, "sft") for turn in row["completion"]] == ["later", "fine"]


def test_a_release_is_read_but_not_judged(tmp_path):
    needs_module("kingfisher_sdk")
    out = build(write_jsonl(tmp_path / "a.jsonl", [episode("a"), episode("b", reward=0)]), tmp_path / "out", workers=1)
    flags = ["--table=traces", "--table=messages", "--license=mit", "--workers=1", "--key-file", tmp_path / "key"]
    run_here("tracemill", "release", out, "-o", tmp_path / "public", *flags)
    with viewing(tmp_path / "public") as viewer:
        for link in {*links(viewer.enter().page("/"), "/"), "/traces"}:
            viewer.page(link)
        page = viewer.page(links(viewer.page("/traces"), "/trace?")[0])
        assert "in the loss" in page and "data-subject" not in page


@pytest.mark.parametrize("name", ["rl", "rl-tree"])
def test_tokens_have_the_label_and_advantage_of_their_row(tmp_path, name):
    nodes = [node("user", "q"), node("assistant", "ab", 0), node("assistant", "ac", 0), node("assistant", "no", 0)]
    logs = write_jsonl(tmp_path / "a.jsonl", [episode("a", nodes=nodes, task="t"), episode("b", reward=0, task="t")])
    verdicts = write_jsonl(tmp_path / "v.jsonl", [{"trace_id": "trace-a", "node": 3, "verdict": "bad"}])
    data = tracemill.open(build(logs, tmp_path / "out", views=[name], verdicts=verdicts, workers=1))
    tokens = [token for stretch in recorded_stretches(data, (0, 0), "trace-a") for token in stretch.tokens()]
    assert [(chr(token.id), token.trained, token.logprob, token.advantage) for token in tokens] == [
        ("q", False, None, None),
        *((letter, True, -0.5, 0.5) for letter in "abac"),
        *((letter, False, -0.5, None) for letter in "no"),
    ]


def test_the_browser_gets_an_address_that_works_once(tmp_path, monkeypatch):
    (browser := tmp_path / "browser").write_text(
        f'#!/bin/sh\necho "$1" > {tmp_path}/part; mv {tmp_path}/part {tmp_path}/given'
    )
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    out = build(write_jsonl(tmp_path / "a.jsonl", [episode("a")]), tmp_path / "out", workers=1)
    with viewing(out, browse=True) as viewer:
        wait_until((tmp_path / "given").exists)
        path = (tmp_path / "given").read_text().strip().removeprefix(viewer.origin)
        assert path not in viewer.address and viewer.ask(path)[0] == 200
        assert viewer.ask(path, Cookie="a=b")[0] == 403
    assert viewer.process.returncode == 0
