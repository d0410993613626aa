"""Uses a notebook's link as JupyterLab's page does. As a script, it runs code: LINK CODE."""

import json
import sys
import urllib.request
import uuid
from contextlib import closing
from urllib.parse import parse_qs, quote, urlsplit

import websocket

PATIENCE_S = 90


class Jupyter:
    def __init__(self, link):
        parts = urlsplit(link.strip())
        (self.token,) = parse_qs(parts.query)["token"]
        self.address = parts.netloc
        self._headers = {"Authorization": f"token {self.token}"}

    def ask(self, method, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://{self.address}/api/{quote(path)}"
        request = urllib.request.Request(url, data, self._headers, method=method)
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as response:
            return json.loads(response.read() or "null")

    def save(self, path, source):
        body = {"type": "notebook", "content": notebook_with(source)}
        self.ask("PUT", f"contents/{path}", body)

    def run(self, code):
        """Return what the code prints in the server's first kernel, which is started if need be."""
        kernel, *_ = self.ask("GET", "kernels") or [self.ask("POST", "kernels", {})]
        url = f"ws://{self.address}/api/kernels/{kernel['id']}/channels"
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        content = {"code": code, "silent": False}
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
        printed = ""
        with closing(websocket.create_connection(url, PATIENCE_S, header=self._headers)) as channel:
            channel.send(json.dumps(request | {"channel": "shell"}))
            while True:
                message = json.loads(channel.recv())
                if message["parent_header"].get("msg_id") == header["msg_id"]:
                    assert message["msg_type"] != "error", message["content"]
                    printed += message["content"].get("text", "")
                    if message["content"].get("execution_state") == "idle":
                        return printed


def notebook_with(source):
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "execution_count": None, "outputs": []}
    kernel = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}
    return {
        "cells": [cell | {"source": source}],
        "metadata": {"kernelspec": kernel},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


if __name__ == "__main__":
    print(Jupyter(sys.argv[1]).run(sys.argv[2]), end="")
