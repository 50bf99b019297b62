from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="codex", recognise=lambda head: None, read=lambda unit, sink: None)
