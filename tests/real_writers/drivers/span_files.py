"""Writes each job's spans with OpenTelemetry's own exporter for OTLP JSON files."""

from contextlib import contextmanager
from pathlib import Path

from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

finished = InMemorySpanExporter()
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(finished))
trace.set_tracer_provider(provider)


@contextmanager
def traced(job):
    with trace.get_tracer("guide").start_as_current_span("conversation"):
        yield
    exporter = FileSpanExporter(Path(job.folder, "spans.jsonl"))
    for span in finished.get_finished_spans():
        exporter.export([span])
    exporter.shutdown()
    finished.clear()
