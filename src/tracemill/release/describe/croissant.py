"""croissant.json: the Parquet files of a release, described for MLCommons Croissant 1.0."""

import json
from typing import Any

import pyarrow as pa

from tracemill.folder.manifest import Manifest
from tracemill.folder.schema.columns import Row, description_of, schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS

_TERMS = (
    "citeAs column equivalentProperty extract field fileProperty fileObject fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate separator source "
    "subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    **{term: f"cr:{term}" for term in _TERMS.split()},
}


def croissant(manifest: Manifest) -> bytes:
    """One record set for each split of a view, and for each table that has rows."""
    sets = {
        f"{view}-{split}": (f"data/{view}/{split}-*.parquet", VIEW_ROWS[view])
        for view, entry in manifest["views"].items()
        for split in entry["rows"]
    }
    sets |= {table: (f"tables/{table}/*.parquet", TABLES[table]) for table, rows in manifest["tables"].items() if rows}
    document = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": manifest["name"],
        "description": "Training data made from agent logs by tracemill. README.md says what was redacted.",
        "license": manifest["license"],
        "distribution": [
            {"@type": "cr:FileSet", "@id": f"{name}-files", "includes": glob, "encodingFormat": "application/x-parquet"}
            for name, (glob, _) in sets.items()
        ],
        "recordSet": [_record_set(name, row_type) for name, (_, row_type) in sets.items()],
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def _record_set(name: str, row_type: type[Row]) -> dict[str, Any]:
    fields = [
        {
            "@type": "cr:Field",
            "@id": f"{name}/{field.name}",
            "name": field.name,
            "description": field.metadata[b"description"].decode(),
            "dataType": data_type,
            **({"repeated": True} if pa.types.is_list(field.type) else {}),
            "source": {"fileSet": {"@id": f"{name}-files"}, "extract": {"column": field.name}},
        }
        for field in schema_of(row_type)
        if (data_type := _data_type(field.type.value_type if pa.types.is_list(field.type) else field.type))
    ]
    return {
        "@type": "cr:RecordSet",
        "@id": name,
        "name": name,
        "description": description_of(row_type),
        "field": fields,
    }


def _data_type(kind: pa.DataType) -> str | None:
    """None for structs and raw bytes, which are left undescribed."""
    if kind in (pa.string(), pa.json_()):
        return "sc:Text"
    if pa.types.is_boolean(kind):
        return "sc:Boolean"
    return "sc:Integer" if pa.types.is_integer(kind) else "sc:Float" if pa.types.is_floating(kind) else None
