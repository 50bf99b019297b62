from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="call-log", recognise=lambda head: None, read=lambda unit, sink: None)
