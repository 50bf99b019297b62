"""The viewer as a person uses it, in Chromium."""

import base64
import io
import os
import subprocess
from urllib.parse import urlsplit

import pytest
from builds import start_build, wait_until
from conversations import call, chat, say, trained
from support import SCRIPTS, build, jsonl, manifest, needs_module, needs_program, write_jsonl
from viewing import viewing

import tracemill

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
HOSTILE = "<script>alert(1)</script><img src=//other.example/x onerror=alert(2)>\"'{{ 7 * 7 }}"


@pytest.fixture
def expect():
    expect = needs_module("playwright.sync_api").expect
    expect.set_options(timeout=90_000)
    return expect


@pytest.fixture(scope="module")
def chromium():
    """A browser in which no name resolves."""
    flags = [*FLAGS.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    program = needs_program("chromium")
    with needs_module("playwright.sync_api").sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=flags)
        yield chromium
        chromium.close()


@pytest.fixture
def browser(chromium):
    """A new profile. A script's error, a dialog or a request to elsewhere fails the test."""
    context, faults = chromium.new_context(viewport={"width": 1280, "height": 800}), []
    context.set_default_timeout(90_000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    context.on("request", lambda sent: urlsplit(sent.url).hostname == "127.0.0.1" or faults.append(sent.url))
    yield context
    context.close()
    assert not faults


def opened(browser, viewer, path):
    page = browser.new_page()
    page.goto(f"{viewer.origin}{path}{'&' if '?' in path else '?'}{urlsplit(viewer.address).query}")
    return page


def test_a_review_from_the_keyboard_reaches_the_next_build(browser, expect, tmp_path):
    logs = [chat("one?", "right", "sure?", "wrong"), chat("two?", "awful"), chat("three?", "fine"), chat("4?", "x")]
    options = {"where": "opening != '4?'", "split": "train=1", "views": ["sft", "kto"], "no_reasoning": True}
    out = build(write_jsonl(tmp_path / "my logs/a.jsonl", logs), tmp_path / "out", workers=1, **options)
    file, before = tmp_path / "out.verdicts.jsonl", manifest(out)["options"]
    with viewing(out) as viewer:
        page = opened(browser, viewer, "/traces")
        page.keyboard.press("j")
        expect(page.locator("a.selected")).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator("#trace.selected")).to_be_visible()
        other = opened(browser, viewer, page.url.removeprefix(viewer.origin))

        page.keyboard.type("jgbn")
        page.get_by_label("A note on reply 3").fill(HOSTILE)
        page.keyboard.press("Enter")
        expect(other.locator("#n3 q")).to_have_text(HOSTILE)
        expect(other.locator("#n3 [aria-pressed=true]")).to_have_text("Bad")
        other.locator("#n1").get_by_text("Good").click()
        expect(page.locator("#n1 [aria-pressed=true]")).to_have_count(0)

        # A slip, which is undone from the next trace.
        for key, reply in [("B", "awful"), ("u", "right"), ("G", "awful"), ("B", "fine")]:
            page.keyboard.press(key)
            expect(page.locator("#n1")).to_contain_text(reply)
            expect(page.locator("#trace.selected")).to_be_visible()
        viewer.process.kill()
        viewer.process.wait()
        page.keyboard.press("b")
        expect(page.locator("#toast")).to_contain_text("Not saved")
    said = [(line.get("node"), line["verdict"]) for line in jsonl(file)]
    assert said[:4] == [(1, "good"), (3, "bad"), (3, "bad"), (1, None)]
    assert said[4:] == [(None, verdict) for verdict in ("bad", None, "good", "bad")]

    with viewing(out) as viewer:
        page = opened(browser, viewer, "/verdicts")
        expect(page.locator(".list .tag")).to_have_text(["bad", "good", "bad"])
        path = {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(page.inner_text("#command"), shell=True, check=True, capture_output=True, env=os.environ | path)
    assert trained(out) == ["right", "fine"]
    assert manifest(out)["options"] == before | {"verdicts": str(file)}


def test_a_long_conversation_is_found_and_read_and_its_text_stays_text(browser, expect, tmp_path):
    needs_module("PIL.Image").new("RGB", (7, 5)).save(picture := io.BytesIO(), "PNG")
    addresses = [f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}", "http://other.example/a.png"]
    images = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
    edit = call("c", HOSTILE, old_string="same\nold", new_string="same\nnew")
    result = "\n".join(f"line {n} {'needle' * (n == 2000)}" for n in range(4000))
    turns = [say("assistant", HOSTILE, reasoning_content=HOSTILE, tool_calls=[edit])]
    turns += [say("tool", result, tool_call_id="c"), *(f"turn {n}" for n in range(3, 1300)), say("user", images)]
    logs = [chat("short?", "yes"), chat(HOSTILE, *turns)]
    with viewing(build(write_jsonl(tmp_path / "a.jsonl", logs), tmp_path / "out", workers=1)) as viewer:
        page = opened(browser, viewer, "/traces")
        page.keyboard.press("/")
        expect(page.get_by_label("Search")).to_be_focused()
        page.keyboard.type("NEEDLE\n")
        page.wait_for_url("**/traces?search=NEEDLE")
        page.reload()
        expect(page.locator(".list mark")).to_have_text(["needle"])
        page.get_by_role("link", name="<script>").click()
        expect(page.locator("#n1 .text")).to_have_text([HOSTILE, HOSTILE, "same", "-old", "+new"])
        # The fold that holds the match was too long to send, and is fetched.
        expect(page.get_by_text("line 2000 needle")).to_be_visible()
        page.get_by_role("link", name="Next →").first.click()
        page.locator("img.picture").scroll_into_view_if_needed()
        expect(page.locator("img.picture")).to_have_js_property("naturalWidth", 7)
        expect(page.locator(".attachment")).to_contain_text("other.example")
        page.get_by_role("link", name="Rows").click()
        expect(page.locator("#r1-0")).to_contain_text(HOSTILE)


def test_the_curves_follow_a_run_and_lead_to_its_rollouts(browser, expect, tmp_path):
    def train(step):
        with tracemill.Recorder(tmp_path / "logs/run") as run:
            for reward in (0, step):
                with run.rollout(task="task", step=step) as rollout:
                    rollout.turn([{"role": "user", "content": f"asked at step {step}"}], f"worth {reward}")
                    rollout.reward(reward)

    train(1)
    out = tmp_path / "out"
    with start_build([tmp_path / "logs", "-o", out, "--watch", "--workers", 1]) as watcher:
        try:
            wait_until((out / "manifest.json").exists)
            with viewing(out) as viewer:
                page = opened(browser, viewer, "/")
                points = page.locator("#training figure").first.locator("a")
                expect(points).to_have_count(1)
                train(2)
                expect(points).to_have_count(2)
                points.last.click()
                expect(page.locator(".list .opening a")).to_have_text(["asked at step 2"] * 2)
                page.locator(".list .opening a").first.click()
                page.get_by_role("link", name="Group").click()
                expect(page.locator(".shared .text")).to_have_text(["asked at step 2"])
                expect(page.locator(".rollouts .text")).to_have_text(["worth 2", "worth 0"])
        finally:
            watcher.terminate()
