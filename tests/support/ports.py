"""A job that serves a TCP port, and what its owner does to reach it."""

import re
import socket

# `python -c SERVER PORT` greets each connection with the job's id, attempt and rank, and then
# repeats what it reads. It ends with the code N when it reads `exit N`.
SERVER = """
import os, socketserver, sys

class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        names = ("GPUBUS_JOB_ID", "GPUBUS_ATTEMPT", "RANK")
        self.request.sendall(" ".join(os.environ.get(n, "-") for n in names).ljust(20).encode())
        while data := self.request.recv(2**16):
            if data.startswith(b"exit "):
                os._exit(int(data[5:]))
            self.request.sendall(data)

socketserver.ThreadingTCPServer.allow_reuse_address = True
server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
print("listening", flush=True)
server.serve_forever()
"""


def server(port):
    return ("--", "python3", "-S", "-c", SERVER, str(port))


def free_port():
    with socket.create_server(("", 0)) as probe:
        return probe.getsockname()[1]


def local_port_in(output):
    """Read a command's output as far as the next forwarded port, and return that port."""
    for line in output:
        text = line if isinstance(line, str) else line.decode()
        if match := re.search(r"localhost:(\d+) leads to", text):
            return int(match[1])
    raise AssertionError("the command ended with no port")


def connect(port, host="127.0.0.1"):
    return socket.create_connection((host, port), timeout=60)


def greeting(connection):
    return receive(connection, 20).decode().split()


def receive(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data
