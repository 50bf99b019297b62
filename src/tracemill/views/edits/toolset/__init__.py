"""Rewrites the calls of many harnesses as one set of four tools: `--toolset`.

Start at `rewrite.py`. `vocabulary.py` declares the four tools, and `harnesses.py` what each harness calls them.
`text_actions.py` first turns actions that were written as text into calls. `actions.py` then says what a call does,
with the help of `patches.py` for Codex's patches and of `file_viewer.py` for SWE-agent's editor.
`prompts.py` replaces the prompts that teach the old tools.
"""
