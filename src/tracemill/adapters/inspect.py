from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="inspect", recognise=lambda head: None, read=lambda unit, sink: None)
