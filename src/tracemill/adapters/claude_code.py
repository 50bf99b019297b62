from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="claude-code", recognise=lambda head: None, read=lambda unit, sink: None)
