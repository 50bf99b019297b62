"""Works out what to read, without parsing it.

`stage.py` recognises the files and packs them into parts, with the tasks of `scanning.py`. `shares.py` shares out the
records of large Parquet files and call logs. `missing.py` finds the logs of the last build that are gone.
"""
