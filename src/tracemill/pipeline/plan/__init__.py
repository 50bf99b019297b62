"""Works out what to read, without parsing it.

`stage.py` recognises the files and packs them into parts, with the tasks of `scanning.py`. `missing.py` finds the logs
of the last build that are gone.
"""
