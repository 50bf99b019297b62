"""Writes the two descriptions of a release: the dataset card, and its metadata for MLCommons Croissant 1.0."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tracemill.folder.manifest import Manifest
from tracemill.folder.schema.columns import description_of, schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.model.columns import Row
from tracemill.model.escaping import for_markdown, markdown_table
from tracemill.model.numbers import counted
from tracemill.options.building import READ, Options
from tracemill.options.parsing import declared
from tracemill.pipeline.describe.card import front_matter, token_sections, usage_sections
from tracemill.storage.blobs import Blob

_KIND_LABELS = {
    "secret": "Secrets",
    "email": "E-mail addresses",
    "user": "User names and git authors",
    "phone": "Phone numbers",
    "ip": "Public IP addresses",
    "financial": "Card and bank numbers",
    "name": "Other names of people",
    "listed": "Listed strings",
}
_NO_FILTER = {"views", "exports", *(name for name, option in declared(Options).items() if option.flag.group == READ)}
_MODELS_SHOWN = 30
_LIMITS = """\
- Redaction can miss values of every kind that it sought, above all a secret that has no known shape and no telling \
context. It did not look for postal addresses, private code, or the kinds marked "not sought" above.
- A model trained on this data may learn to write the placeholders and the stand-ins.
- The logs may hold material under other terms than this licence, such as a model provider's."""

_CROISSANT_TERMS = (
    "citeAs column equivalentProperty extract field fileProperty fileObject fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate separator source "
    "subField transform"
)
_CROISSANT_CONTEXT = {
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
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS.split()},
}


def release_card(manifest: Manifest, files: Mapping[str, Blob]) -> str:
    """Returns the text of README.md."""
    name, licence, origin = manifest["name"], manifest["license"], manifest["provenance"]
    metadata = {"license": licence, "pretty_name": name, "task_categories": ["text-generation"]}
    sources = [(kind, n["files"], n["records"], n["bytes"]) for kind, n in origin["sources"].items()]
    models = [for_markdown(model) for model in origin["models"][:_MODELS_SHOWN]]
    more = " and others" if len(origin["models"]) > _MODELS_SHOWN else ""
    warnings = map(for_markdown, manifest["warnings"])
    sections = [
        front_matter(manifest, files, metadata),
        f"# {for_markdown(name)}",
        f"Training data made from agent logs by tracemill {manifest['version']}. Licence: `{licence}`.",
        *usage_sections(manifest, files),
        *token_sections(manifest["views"]),
        "## Sources",
        markdown_table(["Format", "Files", "Records", "Bytes"], sources),
        f"Models: {', '.join(models) or 'not recorded'}{more}.",
        *_filters(manifest),
        *_redaction(manifest),
        *_other_files(manifest),
        "## Limits",
        "\n".join([_LIMITS, *_unsearched(manifest), *(f"- In this release, {warning}" for warning in warnings)]),
    ]
    return "\n\n".join(sections) + "\n"


def _unsearched(manifest: Manifest) -> list[str]:
    """Returns the lines that say what became of attachments and of recorded token ids."""
    settings = manifest["redaction"]
    attachments = (
        "Images are published without their metadata. **Nobody searched their pixels**, which may show secrets or "
        "people. Other binary attachments were left out, with the replies behind them."
        if settings["keeps_images"]
        else "Images, sound and other binary attachments were left out, with the replies behind them."
    )
    tokens = (
        "Recorded token ids are published only where they were decoded and searched."
        if settings["decodes_tokens"]
        else "Recorded token ids were judged by the text logged with them. **Nobody decoded them**, and they may "
        "spell more."
    )
    return [
        f"- {attachments} Text attachments were searched.",
        f"- {tokens} Rows whose tokens could spell a finding are missing, and the others' advantages still count them.",
    ]


def _filters(manifest: Manifest) -> list[str]:
    """Returns the section on the build's options and on what was left out."""
    defaults = Options().recorded()
    chosen = [
        (f"--{name.replace('_', '-')}", _spelled(value))
        for name, value in manifest["options"].items()
        if name not in _NO_FILTER and value != defaults.get(name)
    ]
    left_out = [
        (view, count, unit, reason)
        for view, entry in manifest["views"].items()
        for unit, counts in (("traces", entry["traces_left_out"]), ("rows", entry["rows_left_out"]))
        for reason, count in counts.items()
    ]
    traces, runs = (manifest["counts"][f"{unit}_not_selected"] for unit in ("traces", "runs"))
    dropped = f"{counted(traces, 'trace')} and {counted(runs, 'whole run')}"
    return [
        "## Splits and filters",
        markdown_table(["Option", "Value"], chosen) if chosen else "There is one split, and no filter was set.",
        markdown_table(["View", "Left out", "Unit", "Reason"], left_out) if left_out else "No view left anything out.",
        *([f"No table or export holds what the filters left out: {dropped}."] if traces or runs else []),
    ]


def _spelled(value: object) -> str:
    """Spells an option's value as it is typed."""
    if isinstance(value, dict):
        return ",".join(f"{name}={share}" for name, share in value.items())
    return ", ".join(value) if isinstance(value, list) else str(value)


def _redaction(manifest: Manifest) -> list[str]:
    """Returns the section that counts what was redacted."""
    counts, settings = manifest["counts"]["redactions"], manifest["redaction"]
    rows = []
    for kind, label in _KIND_LABELS.items():
        if kind in settings["kinds"]:
            rows.append((label, counts[kind]["values"], counts[kind]["places"]))
        else:
            rows.append((label, "not sought", "not sought"))
    scanner = settings["scanner"]
    found_by = f" Secrets were found by {scanner['name']} {scanner['version']} and further patterns." if scanner else ""
    if model := settings["names_model"]:
        found_by += f" Names were found by the model {for_markdown(model)}."
    return [
        "## Redaction",
        "People's details became made-up values of the same shape, which belong to no one. Secrets and listed strings "
        f"became placeholders of the form `[KIND_hash]`. A value has the same one wherever it occurs.{found_by} "
        "The finished files were scanned again.",
        markdown_table(["Kind", "Distinct values", "Places"], rows),
    ]


def _other_files(manifest: Manifest) -> list[str]:
    """Returns the section that lists the tables and exports."""
    rows = [(f"tables/{table}", count) for table, count in manifest["tables"].items() if count]
    rows += [(path, entry["rows"]) for path, entry in manifest["exports"].items()]
    return [
        "## Other files",
        *([markdown_table(["Path", "Rows"], rows)] if rows else []),
        "`croissant.json` describes the Parquet files. `manifest.json` has every file's checksum, which "
        "`tracemill verify` checks.",
    ]


def croissant(manifest: Manifest) -> bytes:
    """Returns croissant.json, with a record set for each split of a view and for each table that has rows."""
    sets = {
        f"{view}-{split}": (f"data/{view}/{split}-*.parquet", VIEW_ROWS[view])
        for view, entry in manifest["views"].items()
        for split in entry["rows"]
    }
    sets |= {table: (f"tables/{table}/*.parquet", TABLES[table]) for table, rows in manifest["tables"].items() if rows}
    document = {
        "@context": _CROISSANT_CONTEXT,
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
    """Describes the columns of one view or table."""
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
    """Returns Croissant's name for a type, or None for structs and raw bytes, which are left undescribed."""
    if kind in (pa.string(), pa.json_()):
        return "sc:Text"
    if pa.types.is_boolean(kind):
        return "sc:Boolean"
    if pa.types.is_integer(kind):
        return "sc:Integer"
    return "sc:Float" if pa.types.is_floating(kind) else None
