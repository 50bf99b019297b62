"""The skills view as one Markdown file per run."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tracemill.folder import shards
from tracemill.model.escaping import for_markdown
from tracemill.storage.blobs import Blob

_HEADINGS = {"win": "What worked", "dead_end": "Dead ends", "finding": "Findings"}


def lesson_files(skills: Blob) -> Iterator[tuple[str, bytes]]:
    """Each file's path and content."""
    rows = (row for group in shards.row_groups(skills) for row in group.to_pylist())
    for run_id, found in groupby(rows, lambda row: row["run_id"]):
        lessons = list(found)
        task = lessons[0]["task"] or "untitled run"
        sections = [f"# Lessons: {for_markdown(task)}"]
        for kind, heading in _HEADINGS.items():
            chosen = [row for row in lessons if row["kind"] == kind]
            chosen.sort(key=lambda row: -abs(row["improvement"] or 0))
            if chosen:
                sections.append("\n".join([f"## {heading}", "", *map(_line, chosen)]))
        words = "-".join(re.findall(r"[a-z0-9]+", task.lower())[:6])[:48]
        name = "-".join(filter(None, (words, re.sub(r"\W", "", run_id, flags=re.ASCII)[:12])))
        yield f"exports/skills/{name}.md", ("\n\n".join(sections) + "\n").encode()


def _line(lesson: dict[str, Any]) -> str:
    title = f"**{for_markdown(lesson['hypothesis'])}**" if lesson["hypothesis"] else "Note"
    change = "" if lesson["improvement"] is None else f" (improvement {lesson['improvement']:+.6g})"
    return f"- {title}{change}" + (f": {for_markdown(lesson['insight'])}" if lesson["insight"] else "")
