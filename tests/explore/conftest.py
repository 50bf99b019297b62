import json
import shutil

import pytest
from support import SAMPLES, build, manifest


@pytest.fixture(scope="session")
def built_samples(tmp_path_factory):
    out = tmp_path_factory.mktemp("explore") / "samples"
    return build(SAMPLES, out, views=["sft", "chat", "rl"], split="train=0.7,test=0.3", workers=1)


@pytest.fixture
def views_only(built_samples, tmp_path):
    """The least that a released folder holds: views, and no tables or inputs."""
    folder = tmp_path / "public"
    shutil.copytree(built_samples / "data", folder / "data")
    whole = manifest(built_samples)
    kept = {key: whole[key] for key in ("generator", "format_version", "options", "views")}
    files = {path: entry for path, entry in whole["files"].items() if path.startswith("data/")}
    release = kept | {"kind": "release", "counts": {}, "tables": {}, "files": files}
    (folder / "manifest.json").write_text(json.dumps(release))
    return folder
