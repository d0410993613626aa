"""Plain ZeroMQ sockets on a test cluster's own bus, as another program would open them."""

import msgpack
import zmq

from gpubus.bus.sockets import use_keys
from gpubus.home.network import credentials


class Wire:
    def __init__(self, home):
        self.me = credentials(home)
        self._context = zmq.Context()

    def close(self):
        self._context.destroy(linger=0)

    def _connect(self, kind, endpoint, bus, keys):
        socket = self._context.socket(kind)
        socket.rcvtimeo = 30_000
        use_keys(socket, keys or self.me.keys, bus.key)
        socket.connect(endpoint)
        return socket

    def subscriber(self, prefix, vlan=10, keys=None):
        bus = self.me.network.bus(vlan)
        socket = self._connect(zmq.SUB, bus.publish_endpoint, bus, keys)
        socket.subscribe(prefix)
        return socket

    def dealer(self, keys=None):
        bus = self.me.network.bus(10)
        return self._connect(zmq.DEALER, bus.endpoint, bus, keys)


def published_until(subscriber, done):
    """Each (topic, frame, raw bytes), up to and including the first frame that `done` accepts."""
    seen = []
    while not seen or not done(seen[-1][1]):
        topic, data = subscriber.recv_multipart()
        seen.append((topic.decode(), msgpack.unpackb(data), data))
    return seen


def next_frame(dealer):
    while not (data := dealer.recv()):
        pass
    return msgpack.unpackb(data)
