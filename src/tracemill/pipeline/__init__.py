"""The stages of a build, and how their tasks are run, reused and committed."""
