"""Default views and exports that have no rows, and builds that train nothing."""

import re
import shutil

import pytest
from conversations import built, chat
from support import SAMPLES, build, digest, episode, manifest, needs_module, run_here, view

import tracemill


def test_sessions_get_no_word_of_rl_ideas_or_wall_time(tmp_path):
    needs_module("matplotlib")
    from tracemill.explore.report import report_html

    out = build(SAMPLES / "sessions", tmp_path / "out", workers=1)
    assert list(manifest(out)["views"]) == ["sft"] and not manifest(out)["exports"] and not (out / "exports").exists()
    page = re.sub(r'<style>.*?</style>|"data:[^"]*"', "", report_html(tracemill.open(out)), flags=re.DOTALL)
    for text in ((out / "summary.md").read_text(), (out / "README.md").read_text(), page):
        assert not re.findall(r"(?i)\b(?:(?<!-)rl|ideas?|wall|timings|best gain|elapsed|rejects)\b", text)


def test_an_empty_default_view_can_still_be_read_and_explained(tmp_path):
    data = tracemill.open(built(tmp_path, [chat("q", "a")]))
    assert data.views == ["sft"] and data.verify() == []
    assert data.view("rl").collect().is_empty() and "input_ids" in data.view("rl").collect_schema()
    assert "it has no reward" in run_here("tracemill", "list", data.folder, "--view", "rl", "--left-out").stdout
    assert data.export("walltime", tmp_path / "times.csv") == 0


def test_what_is_named_stays_even_if_empty(tmp_path):
    out = built(tmp_path, [chat("q", "a")], views=["sft", "rl"], exports=["trajectory"])
    assert manifest(out)["warnings"] == ["the view rl is empty. Traces left out: it has no reward (1)"]
    assert [path.name for path in (out / "exports").iterdir()] == ["trajectory.jsonl"]


def test_views_and_exports_come_and_go_in_rebuilds(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    shutil.copytree(SAMPLES / "sessions", logs)
    shutil.copytree(SAMPLES / "verifiers/train", logs / "more/train")
    shutil.copytree(SAMPLES / "walltime", logs / "more/walltime")
    first = digest(build(logs, out, workers=1, ignore=["more"]))
    assert list(manifest(build(logs, out, workers=1))["views"]) == ["sft", "rl"]
    assert list(manifest(out)["exports"]) == ["exports/walltime_summary.csv"]
    assert digest(build(logs, out, workers=1, ignore=["more"])) == first and tracemill.open(out).verify() == []
    assert not (out / "exports").exists() and not (out / "data/rl").exists()


def test_a_build_that_trains_nothing_says_why_once(tmp_path):
    out = built(tmp_path, [chat("q", "")])
    assert manifest(out)["warnings"] == ["the view sft is empty. Traces left out: a reply is empty (1)"]
    assert "| sft | a reply is empty | 1 |" in (out / "summary.md").read_text()


def test_logs_with_tokens_also_learn_why_rl_is_empty(tmp_path):
    log = episode("a", reward=None)
    log["traces"][0]["nodes"][1]["message"]["content"] = ""
    first, second = manifest(built(tmp_path, [log]))["warnings"]
    assert "sft is empty" in first and second == "the view rl is empty. Traces left out: it has no reward (1)"


def test_wall_times_alone_need_no_warning(tmp_path):
    found = manifest(build(SAMPLES / "walltime", tmp_path / "out", workers=1))
    assert not found["views"] and not any("empty" in warning for warning in found["warnings"])
    assert list(found["exports"]) == ["exports/walltime_summary.csv"]


@pytest.mark.parametrize(("views", "made"), [((), ["sft", "sft-tokens"]), (["sft"], ["sft"])])
def test_a_tokenizer_adds_token_rows_to_the_default_views(tmp_path, tokenizer, trl_templates, views, made):
    template = trl_templates / "qwen3.jinja"
    out = built(tmp_path, [chat("q", "a")], tokenizer=tokenizer, chat_template=template, views=views)
    assert list(manifest(out)["views"]) == made and all(view(out, name) for name in made)


def test_a_tokenizer_without_a_template_still_counts(tmp_path, tokenizer):
    out = built(
        tmp_path, [chat("q", "a"), chat("q", "long " * 900), chat("q", "")], tokenizer=tokenizer, max_tokens=500
    )
    (warning,) = manifest(out)["warnings"]
    assert len(view(out, "sft")) == 1 and "sft-tokens is empty" in warning and "--chat-template" in warning


def test_an_export_of_images_alone_is_on_the_card_and_gives_no_warning_of_an_empty_view(tmp_path):
    out = build(SAMPLES / "browsing", tmp_path / "out", views="vision", exports="swift", workers=1)
    assert manifest(out)["warnings"] == []
    assert "`exports/swift.jsonl` is made from it" in (out / "README.md").read_text()
