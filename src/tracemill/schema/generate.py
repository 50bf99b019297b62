"""Write schemas/ and docs/tables.md from the row classes: `python -m tracemill.schema.generate`."""

import json
from pathlib import Path

import pyarrow as pa

from tracemill.schema.columns import Row, description_of, schema_of
from tracemill.schema.tables import TABLES
from tracemill.schema.views import VIEW_ROWS
from tracemill.version import FORMAT_VERSION

_INTRODUCTION = """\
<!-- Generated from src/tracemill/schema by `make schemas`. -->

# Tables and views

Tables are in `OUT/tables/<name>/` and views in `OUT/data/<name>/`. `schemas/` has the same columns as JSON.

An unknown value is null. A column described as JSON is a plain string; in it, NaN and the infinities are the strings
`"NaN"`, `"Infinity"` and `"-Infinity"`. An entry of `arrays` is named by its place in the record, such as `is_content`,
`loss_weights/ce` or `info/embedding`, and holds C-order bytes of a NumPy `dtype`."""


def type_name(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"list<{type_name(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{', '.join(f'{field.name}: {type_name(field.type)}' for field in kind)}>"
    return {"extension<arrow.json>": "arrow.json", "float": "float32", "double": "float64"}.get(str(kind), str(kind))


def columns_of(row_type: type[Row]) -> list[dict[str, str]]:
    return [
        {"name": field.name, "type": type_name(field.type), "description": field.metadata[b"description"].decode()}
        for field in schema_of(row_type)
    ]


def generated_files() -> dict[str, str]:
    """Each file's text, by its path in the project."""
    files, page = {}, [_INTRODUCTION]
    for group, row_types in (("tables", TABLES), ("views", VIEW_ROWS)):
        page.append(f"## {group.title()}")
        for name, row_type in row_types.items():
            description, columns = description_of(row_type), columns_of(row_type)
            schema = {"name": name, "format_version": FORMAT_VERSION, "description": description, "columns": columns}
            files[f"schemas/{group}/{name}.json"] = json.dumps(schema, indent=2) + "\n"
            rows = [f"| `{column['name']}` | `{column['type']}` | {column['description']} |" for column in columns]
            page += [f"### {name}", description, "\n".join(["| Column | Type | Meaning |", "|---|---|---|", *rows])]
    return files | {"docs/tables.md": "\n\n".join(page) + "\n"}


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
