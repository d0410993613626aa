"""A running `gpubus dashboard`, and requests to it."""

import http.client
import json
from urllib.parse import urlencode, urlsplit

HOSTILE = "<img src=x onerror=window.hacked=1></pre><script>window.hacked=1</script>"


class Dashboard:
    def __init__(self, cluster, *arguments):
        self._process = cluster.spawn("dashboard", *map(str, arguments))
        self.url = self._process.stdout.readline().decode().strip()
        assert self.url, self._process.stderr.read()
        self.port, self.token = urlsplit(self.url).port, self.url.partition("token=")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        said = self._process.communicate()[1].decode()
        assert self._process.returncode == 0 and "Traceback" not in said, said

    def ask(self, path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request(
            method, path, headers={"Authorization": f"Bearer {self.token}"} | headers
        )
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def parts(self, **choices):
        return json.loads(self.ask(f"/live?{urlencode(choices)}")[1])
