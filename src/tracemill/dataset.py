"""A built folder, opened for reading."""

import os

import polars as pl

from tracemill import shards, storage
from tracemill.errors import unknown_name
from tracemill.manifest import Manifest, files_of, read_manifest
from tracemill.schema.tables import TABLES


class _Table:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, dataset: "Dataset", owner: type | None = None) -> pl.LazyFrame:
        return self if dataset is None else dataset.table(self._name)


class Dataset:
    """Each table is an attribute, and a Polars LazyFrame."""

    runs = _Table()
    events = _Table()
    ideas = _Table()
    episodes = _Table()
    traces = _Table()
    messages = _Table()
    calls = _Table()
    timings = _Table()
    rejects = _Table()

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = storage.absolute(os.fspath(folder))
        self.manifest: Manifest = read_manifest(self.folder)
        self._files = files_of(self.folder, self.manifest)

    def table(self, name: str) -> pl.LazyFrame:
        if name not in TABLES:
            raise unknown_name("table", name, TABLES)
        locations = [blob.location for path, blob in self._files.items() if path.startswith(f"tables/{name}/")]
        return pl.scan_parquet(locations, glob=False) if locations else pl.DataFrame(shards.read({}, name)).lazy()
