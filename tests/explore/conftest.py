import pytest
from support import SAMPLES, build, episode, needs_module, run_here, write_jsonl


@pytest.fixture(scope="session")
def built_samples(tmp_path_factory):
    out = tmp_path_factory.mktemp("explore") / "samples"
    return build(SAMPLES, out, views=["sft", "chat", "rl"], split="train=0.7,test=0.3", train_summaries=True, workers=1)


def release(built, folder, *flags):
    needs_module("kingfisher_sdk")
    settings = ["--license", "mit", "--key-file", folder / "key", "--workers", 1]
    run_here("tracemill", "release", built, "-o", folder / "public", *settings, *flags)
    return folder / "public"


@pytest.fixture(scope="session")
def small_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return build(write_jsonl(folder / "traces.jsonl", [episode("a"), episode("b")]), folder / "out")


@pytest.fixture(scope="session")
def views_only(small_build, tmp_path_factory):
    return release(small_build, tmp_path_factory.mktemp("release"))


@pytest.fixture
def release_with_tables(small_build, tmp_path):
    return release(small_build, tmp_path, "--table=runs", "--table=traces", "--table=messages")
