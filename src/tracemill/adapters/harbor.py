from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="atif", recognise=lambda head: None, read=lambda unit, sink: None)
