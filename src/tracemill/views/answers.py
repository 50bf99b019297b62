"""Find a task's reference answer, whatever its log calls it."""

from typing import Any

from tracemill.views.fitting import as_text

# A worked solution comes last, as a task that has both is graded by its short answer.
_KEYS = "answer ground_truth gts target reference_answer expected_answer expected_output reference label solution"
_HOLDERS = ("reward_model", "reward_spec", "info", "extra_info", "metadata")


def answer_of(task: Any) -> str | None:
    if type(task) is not dict:
        return None
    for holder in (task, *map(task.get, _HOLDERS)):
        for value in map(holder.get, _KEYS.split()) if type(holder) is dict else ():
            if value not in (None, "", []):
                return as_text(value[0] if type(value) is list and len(value) == 1 and type(value[0]) is str else value)
    return None
