"""What the drivers share. A driver runs in its writer's environment, and reads its jobs from standard input.

A job has `api`, `url`, `stream`, `questions`, `image` (a PNG file or null), `needs`, and a `folder` for its log.
"""

import base64
import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

SYSTEM = "You are a careful guide."
MODELS = {"chat": "gpt-4o", "responses": "gpt-5", "anthropic": "claude-sonnet-4-5"}


def read_jobs():
    return [SimpleNamespace(**job) for job in json.load(sys.stdin)]


def base64_image(job):
    return base64.b64encode(Path(job.image).read_bytes()).decode()


def image_url(job):
    return f"data:image/png;base64,{base64_image(job)}"


def base_url(job):
    """Returns the URL as the provider's SDK takes it."""
    return job.url if job.api == "anthropic" else f"{job.url}/v1"


def litellm_model(job):
    return f"{'anthropic' if job.api == 'anthropic' else 'openai'}/{MODELS[job.api]}"


@contextmanager
def going_on():
    """Prints an error and goes on, as a user would. The tests notice if a part of the script was never played."""
    try:
        yield
    except Exception:
        traceback.print_exc()
