"""Turns source files into decoded records, in the same way for every format.

Start with listing.py, which finds the files. files.py opens one as a stream, and head.py shows its beginning to the
adapters. framing.py cuts lines and msgpack into records, as json_array.py, long_document.py, nested_lists.py and
parquet_rows.py do for their containers. token_json.py then decodes each record, with fastarrays.py for token arrays.

side_files.py, spreadsheet.py and tokenizer.py read what options name. held_out.py tells test data by its name.
"""
