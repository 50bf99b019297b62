"""What each format version stored still opens whole. The folders beside this file are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from support import build, manifest, view

import tracemill

pytestmark = pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)


def corrected(version, row):
    """A stored row, with the only changes that later releases make on purpose."""
    if version == "v1" and "prompt" in row:
        # A prompt for an idea gives the score to beat. Nothing was merged in this run, so that is its baseline.
        for message in row["prompt"]:
            message["content"] = message["content"].replace("is better.\n", "is better.\n\nScore to beat: 0.5\n")
    return row


@pytest.mark.parametrize("folder", ["built", "released"])
def test_a_folder_opens_verifies_and_exports(stored, folder, tmp_path):
    dataset = tracemill.open(stored / folder)
    assert dataset.verify() == []
    for name, rows in dataset.manifest["tables"].items():
        assert dataset.table(name).collect().height == rows
    for name, entry in dataset.manifest["views"].items():
        assert dataset.view(name).collect().height == sum(entry["rows"].values()) > 0
    assert dataset.export("sft", tmp_path / "sft.jsonl") == 4


def test_a_built_folder_can_be_released_and_built_over(stored, tmp_path):
    out = shutil.copytree(stored / "built", tmp_path / "out")
    settings = {"license": "mit", "key_file": tmp_path / "key", "no_redact": "tokens", "keep_images": True}
    tracemill.release.release(out, tmp_path / "public", **settings)
    for name in manifest(out)["views"]:
        for new, old in zip(view(tmp_path / "public", name), view(out, name), strict=True):
            # The columns that were added since are null.
            assert new == dict.fromkeys(new) | old
    assert tracemill.open(build(None, out, config=stored / "recipe.toml")).verify() == []


def test_the_filters_of_a_built_folder_hold_in_its_release(stored, tmp_path):
    out, public = shutil.copytree(stored / "built", tmp_path / "out"), tmp_path / "public"
    # As it would be if its filter had let nothing into any view.
    built = manifest(out)
    built["options"]["where"] = "reward > 100"
    built["files"] = {path: entry for path, entry in built["files"].items() if not path.startswith("data/")}
    (out / "manifest.json").write_text(json.dumps(built | {"views": {}}))
    tracemill.release.release(out, public, license="mit", key_file=tmp_path / "key", tables=["ideas", "messages"])
    assert manifest(public)["tables"] == {"ideas": 0, "messages": 0}
    assert {entry["rows"] for entry in manifest(public)["exports"].values()} == {0}


def test_the_recipe_builds_the_recording_into_the_same_rows(stored, tmp_path):
    out = build(None, tmp_path / "out", config=stored / "recipe.toml")
    tables, joined = manifest(stored / "built")["tables"], {}
    if stored.name == "v1":
        # Each format in a recording was a run. The folder now has the id of its episodes' run.
        tables |= {"media": 0, "runs": 1}
        joined["run_id"] = tracemill.open(stored / "built").runs.filter(format="verifiers").collect()["run_id"].item()
    assert manifest(out)["tables"] == tables
    for name in manifest(out)["views"]:
        for new, old in zip(view(out, name), view(stored / "built", name), strict=True):
            assert {column: new[column] for column in old} == corrected(stored.name, old) | joined


def test_a_recording_is_read_and_resumed(stored, tmp_path):
    folder = shutil.copytree(stored / "recording", tmp_path / "recording")
    with tracemill.Recorder(folder) as run:
        assert [idea["score"] for idea in run.ideas().values()] == [0.75, 0.25]
    routing = [episode["traces"][0]["nodes"][0]["routed_experts"] for episode in tracemill.read_episodes(folder)]
    assert [array.tolist() for array in routing] == [[[[n, n], [n, n]]] for n in (201, 202)]
