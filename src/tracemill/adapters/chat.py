from tracemill.adapters.base import Adapter

ADAPTER = Adapter(name="chat", recognise=lambda head: None, read=lambda unit, sink: None)
