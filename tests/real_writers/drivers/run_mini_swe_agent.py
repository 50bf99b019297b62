"""Runs mini-swe-agent with the settings of its `mini` command."""

import os
from pathlib import Path

from jobs import base_url, going_on, image_url, litellm_model, read_jobs
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model
from minisweagent.models.utils.openai_multimodal import DEFAULT_MULTIMODAL_REGEX

os.environ["MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT"] = "2"

for job in read_jobs():
    config = get_config_from_spec("mini.yaml")
    config["model"]["model_class"] = "litellm_response" if job.api == "responses" else "litellm"
    config["model"]["model_kwargs"] |= {"api_base": base_url(job), "api_key": "none"}
    task = job.questions[0]
    if job.image:
        # Its marks for Anthropic's cache fail on a message of several parts.
        config["model"] |= {"multimodal_regex": DEFAULT_MULTIMODAL_REGEX, "set_cache_control": None}
        tag = "MSWEA_MULTIMODAL_CONTENT"
        task += f"<{tag}><CONTENT_TYPE>image_url</CONTENT_TYPE>{image_url(job)}</{tag}>"
    config["agent"] |= {"step_limit": 8, "output_path": Path(job.folder, "task", "task.traj.json")}
    model = get_model(litellm_model(job), config["model"])
    with going_on():
        DefaultAgent(model, LocalEnvironment(**config["environment"]), **config["agent"]).run(task)
