"""The rules that both ends of a tunnel follow. Nothing here has a socket or a clock.

    tunnel.py     many streams in one tunnel, each with its own flow control
    delivery.py   the tunnel's packets, delivered once and in order
    window.py     how many bytes of them may be in flight

`messages/streams.py` has the frames, and `runtime/streams.py` runs a tunnel under asyncio.
"""
