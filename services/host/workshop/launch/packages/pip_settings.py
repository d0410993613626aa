"""Reads pip's settings as pip would, and says the same to uv, which reads none of them."""

import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

_LISTS = (
    *("extra-index-url", "find-links", "trusted-host", "no-binary", "only-binary"),
    *("constraint", "build-constraint", "requirement"),
)
_ALIASES = {"pypi-url": "index-url", "default-timeout": "timeout"}
_AS_VARIABLES = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "retries": ("UV_HTTP_RETRIES",),
}
_TRANSLATED = {
    *_LISTS,
    *_AS_VARIABLES,
    *("index-url", "no-index", "proxy", "timeout", "pre", "no-deps", "require-hashes"),
    *("no-build-isolation", "keyring-provider"),
}
# These make no difference to what is installed in a new virtual environment.
_IMMATERIAL = re.compile(
    r"(no-)?(cache-dir|compile|color|input|clean)|disable-pip-version-check|config-file|log.*|quiet"
    r"|verbose|progress-bar|root-user-action|require-v.*env|break-system-packages|exists-action"
    r"|no-warn-.*|no-python-version-warning|upgrade(-strategy)?|resume-retries|user|index|format"
)
# uv's own variables that would go before pip's index.
UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")


class PipSettings:
    """The settings in pip's configuration files, then in `env`, and then in `options`.

    `options` are those of a requirements file. Making one reads files, so it may block.
    """

    def __init__(
        self, env: Mapping[str, str], cwd: str, options: Iterable[tuple[str, str]] = ()
    ) -> None:
        self._env = env
        self._cwd = cwd
        self.files = _configuration_files(env, cwd)
        written = _read_files(self.files)
        for name, value in env.items():
            if name.startswith("PIP_") and value:
                written[_normal(name.removeprefix("PIP_"))] = value
        self._values = {
            name: value.split() if name in _LISTS else [value] for name, value in written.items()
        }
        for name, value in options:
            if name == "index-url":  # In a file, this also drops the extra indexes before it.
                self._values.pop("extra-index-url", None)
            self._values.setdefault(name, []).append(value or "true")

    def all_of(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def last_of(self, name: str) -> str:
        return self.all_of(name)[-1] if self.all_of(name) else ""

    def is_on(self, name: str) -> bool:
        return self.last_of(name).lower() in ("1", "true", "yes", "on", "y", "t")

    def isolates_builds(self) -> bool:
        """pip reads this setting backwards: `no-build-isolation = false` turns isolation off."""
        return not self.all_of("no-build-isolation") or self.is_on("no-build-isolation")

    def only_for_pip(self) -> list[str]:
        """Return the names of the settings that uv has nothing like."""
        unknown = sorted(self._values.keys() - _TRANSLATED)
        return [name for name in unknown if not _IMMATERIAL.fullmatch(name)]

    def path_in(self, location: str) -> str:
        """Return a path as an absolute one. A URL stays as it is."""
        if "://" in location:
            return location
        return os.path.join(self._cwd, re.sub("^~", lambda _: self._env.get("HOME", "~"), location))

    def network_variables(self) -> dict[str, str]:
        """Return the variables with which uv reaches the network as pip would."""
        variables = {}
        if bundle := self._env.get("REQUESTS_CA_BUNDLE") or self._env.get("CURL_CA_BUNDLE"):
            variables["SSL_CERT_FILE"] = bundle
        for name, theirs in _AS_VARIABLES.items():
            if value := self.last_of(name):
                variables |= dict.fromkeys(theirs, self.path_in(value) if "cert" in name else value)
        if proxy := self.last_of("proxy"):
            names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
            variables |= dict.fromkeys(names, proxy if "://" in proxy else f"http://{proxy}")
        if timeout := re.match(r"[1-9]\d*", self.last_of("timeout")):
            variables["UV_HTTP_TIMEOUT"] = timeout[0]
        if hosts := self.all_of("trusted-host"):
            variables["UV_INSECURE_HOST"] = " ".join(hosts)
        if self.last_of("keyring-provider") in ("subprocess", "import"):
            variables["UV_KEYRING_PROVIDER"] = "subprocess"
        return variables

    def index_variables(self) -> dict[str, str]:
        """Return the variables with which uv takes the best version that any of pip's places has.

        Only a flag can say `no-index` to uv.
        """
        variables = {"UV_INDEX_STRATEGY": "unsafe-best-match"}
        if index := self.last_of("index-url"):
            variables["UV_DEFAULT_INDEX"] = self._url_of(index)
        if others := self._existing("extra-index-url"):
            variables["UV_INDEX"] = " ".join(others)
        if links := self._existing("find-links"):
            variables["UV_FIND_LINKS"] = ",".join(link.replace(",", "%2C") for link in links)
        return variables

    def _existing(self, name: str) -> list[str]:
        """Return a setting's places as URLs. pip passes over a missing folder, and uv would not."""
        places = map(self.path_in, self.all_of(name))
        return [self._url_of(each) for each in places if "://" in each or os.path.exists(each)]

    def _url_of(self, location: str) -> str:
        return location if "://" in location else Path(self.path_in(location)).as_uri()


def _configuration_files(env: Mapping[str, str], cwd: str) -> list[str]:
    """Return the files that pip would read, the one that counts most last."""
    named = env.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared_folders = (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
    files = [*(f"{folder}/pip/pip.conf" for folder in shared_folders), "/etc/pip.conf"]
    if named and os.path.exists(path := os.path.join(cwd, named)):
        return [*files, path]
    home = env.get("HOME", "/")
    own_folder = env.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [*files, f"{home}/.pip/pip.conf", f"{own_folder}/pip/pip.conf"]


def _read_files(paths: list[str]) -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in paths:
        parser = configparser.RawConfigParser()
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(path, encoding="utf-8-sig")
        for title in filter(parser.has_section, sections):
            sections[title] |= {
                _normal(key): str(text) for key, text in parser.items(title) if text
            }
    return sections["global"] | sections["install"]


def _normal(name: str) -> str:
    name = name.lower().replace("_", "-").removeprefix("--")
    return _ALIASES.get(name, name)
