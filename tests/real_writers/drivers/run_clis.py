"""Runs the coding agent that the argument names. It is installed in this Python's environment, by npm.

Each job has a home folder of its own, and each question is one start of the program.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from jobs import MODELS, base_url, read_jobs

MODULES = Path(sys.prefix, "node_modules")


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def run(command, home, **variables):
    environment = {**os.environ, "HOME": str(home), "PWD": str(home / "project"), **variables}
    subprocess.run(command, cwd=home / "project", env=environment, stdin=subprocess.DEVNULL, timeout=240)


def pi(job, home):
    api = {"chat": "openai-completions", "responses": "openai-responses", "anthropic": "anthropic-messages"}[job.api]
    model = {"id": MODELS[job.api], "input": ["text", "image"], "reasoning": True}
    provider = {"baseUrl": base_url(job), "api": api, "apiKey": "none", "models": [model]}
    write_json(home / ".pi/agent/models.json", {"providers": {"mock": provider}})
    write_json(home / ".pi/agent/settings.json", {"retry": {"baseDelayMs": 1}, "enableInstallTelemetry": False})
    command = [MODULES / ".bin/pi", "--print", "--model", f"mock/{model['id']}", "--session-dir", job.folder]
    for at, question in enumerate(job.questions):
        more = ["--continue"] if at else ["@picture.png"] if job.image else []
        run([*command, *more, question], home, PI_OFFLINE="1", PI_TELEMETRY="0")


def opencode(job, home):
    # The program itself is in the package for this platform.
    program = min(MODULES.glob("opencode-*/bin/opencode"))
    model = {"attachment": True, "modalities": {"input": ["text", "image"], "output": ["text"]}}
    options = {"baseURL": base_url(job), "apiKey": "none"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"guide": model}}
    settings = {"provider": {"mock": provider}, "model": "mock/guide", "share": "disabled", "snapshot": False}
    variables = {f"OPENCODE_DISABLE_{name}": "true" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")}
    variables |= {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "OPENCODE_PURE": "true"}
    for at, question in enumerate(job.questions):
        more = ["--continue"] if at else ["--file", "picture.png"] if job.image else []
        run([program, "run", question, "--title", "Guide", *more], home, **variables)
    listing = '"$0" session list --format json > ../sessions.json'
    run(["sh", "-c", listing, program], home, **variables)
    session = json.loads((home / "sessions.json").read_text())[0]["id"]
    run(["sh", "-c", '"$0" export "$1" > "$2"/session.json', program, session, job.folder], home, **variables)


def gemini(job, home):
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    write_json(home / ".gemini/settings.json", settings)
    variables = {"GEMINI_API_KEY": "none", "GOOGLE_GEMINI_BASE_URL": job.url, "GEMINI_CLI_NO_RELAUNCH": "true"}
    command = [MODULES / ".bin/gemini", "--yolo", "--model", "gemini-2.5-pro"]
    for at, question in enumerate(job.questions):
        run([*command, *(["--resume", "latest"] if at else []), "--prompt", question], home, **variables)
    for chats in home.glob(".gemini/tmp/*/chats"):
        shutil.copytree(chats, job.folder, dirs_exist_ok=True)


def codex(job, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "guide"
        model_provider = "mock"
        sandbox_mode = "danger-full-access"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        # Without this tool, Codex sends its instructions without the parts on planning, and logs no sign of that.
        tools.update_plan.enabled = true
        model_providers.mock = {{ name = "mock", base_url = "{base_url(job)}", wire_api = "responses" }}
    """)
    command = [MODULES / ".bin/codex", "exec", "--skip-git-repo-check"]
    for at, question in enumerate(job.questions):
        image = ["--image", "picture.png"] if job.image else []
        run([*command, *(["resume", "--last"] if at else []), question, *image], home)
    shutil.copytree(home / ".codex/sessions", job.folder, dirs_exist_ok=True)


converse = {"pi": pi, "opencode": opencode, "gemini-cli": gemini, "codex": codex}[sys.argv[1]]
for job in read_jobs():
    home = Path.cwd() / Path(job.folder).name
    (home / "project").mkdir(parents=True)
    if job.image:
        shutil.copy(job.image, home / "project/picture.png")
    converse(job, home)
