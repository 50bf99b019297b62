"""Adapters for the session logs of coding agents, which give each message once, as it happens.

Such a log is not the model's context: compactions, rewinds, forks and subagents each start another. An adapter here
works out what the model saw before each reply, and samples a reply once however many files repeat it.

Start with `pi`, a short adapter that uses both shared modules. `files` groups related files and stores their
sessions. `replay` applies the rules that most clients follow when they make a request. Claude Code and Codex have
rules of their own, and use `adapters.tree` directly.
"""
