"""Real writers talk to a mock model. A build of their logs must train its whole replies, behind what it received."""

from functools import cache

import pytest
from real_writers.judging import compare, sent_replies, trained_replies
from real_writers.limits import LEFT_OUT, MISTRAINED, excused
from real_writers.writers import chosen_writers, jobs_of, play
from support import build, table


def name_of(job, log):
    return f"{job.writer.name}:{log.format}:{job.name}"


def cases():
    """Yields each job with each of its logs. One worker takes all of a writer's, since they are played together."""
    for writer in chosen_writers():
        for job in jobs_of(writer):
            for log in writer.logs:
                yield pytest.param(job, log, id=name_of(job, log), marks=pytest.mark.xdist_group(writer.name))


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    @cache
    def once(writer):
        folder = tmp_path_factory.mktemp(writer.name)
        return folder, *play(writer, folder)

    return once


@pytest.mark.parametrize(("job", "log"), list(cases()))
def test_the_whole_replies_are_trained_behind_what_the_model_received(played, tmp_path, job, log):
    folder, scripts, status = played(job.writer)
    script = scripts[job.name]
    assert (status, script.errors, script.replies) == (0, [], []), (folder / "output.txt").read_text()[-3000:]

    source = folder / job.name / log.folder
    out = build(source, tmp_path / "out")
    assert {trace["format"] for trace in table(out, "traces")} == {log.format}
    trained = trained_replies(out, "sft")
    if job.scenario.image_side:
        assert trained == [], "a row of text stands behind an image"
        trained = trained_replies(build(source, tmp_path / "vision", views="vision"), "vision")

    # These two APIs give only a summary of the reasoning.
    faults, left_out = compare(trained, sent_replies(script, log), log, job.api in ("responses", "gemini"))
    name = name_of(job, log)
    assert [label for label, _ in faults] == excused(MISTRAINED, name), "\n".join(map(" ".join, faults))
    assert [reply.label for reply in left_out] == excused(LEFT_OUT, name)
