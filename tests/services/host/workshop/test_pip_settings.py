"""pip's settings, as uv is told of them."""

from gpubus.services.host.workshop.launch.packages.pip_settings import PipSettings
from support.projects import write_files

CONFIGURATION = """\
[global]
index-url = https://global/simple
proxy = proxy.lab:3128
trusted_host = one
    two:8080
find-links = missing
    my,wheels
[install]
index-url = https://install/simple
[download]
no-index = true
"""


def settings_in(folder, options=(), **variables):
    write_files(folder, {".config/pip/pip.conf": CONFIGURATION, "my,wheels/any": ""})
    env = {"HOME": str(folder), "XDG_CONFIG_DIRS": str(folder), **variables}
    return PipSettings(env, str(folder), options)


def test_a_file_goes_before_variables_and_those_before_pip_conf(tmp_path):
    def index(*options, **variables):
        found = settings_in(tmp_path, options, **variables).index_variables()
        return found["UV_DEFAULT_INDEX"], found.get("UV_INDEX")

    variables = {"PIP_INDEX_URL": "https://variable", "PIP_EXTRA_INDEX_URL": "https://a https://b"}
    assert index()[0] == "https://install/simple"
    assert index(("extra-index-url", "https://c"), **variables) == (
        "https://variable",
        "https://a https://b https://c",
    )
    assert index(("index-url", "https://file"), **variables) == ("https://file", None)


def test_the_way_to_the_network_and_to_local_wheels_carries_over(tmp_path):
    settings = settings_in(tmp_path, PIP_CERT="ca.pem", PIP_DEFAULT_TIMEOUT="180.5")
    found = settings.network_variables() | settings.index_variables()
    assert found["https_proxy"] == "http://proxy.lab:3128"
    assert found["UV_INSECURE_HOST"] == "one two:8080"
    assert (found["SSL_CERT_FILE"], found["UV_HTTP_TIMEOUT"]) == (f"{tmp_path}/ca.pem", "180")
    assert found["UV_FIND_LINKS"] == f"file://{tmp_path}/my%2Cwheels"
    assert not settings.is_on("no-index")


def test_a_setting_that_uv_lacks_is_left_to_pip(tmp_path):
    settings = settings_in(tmp_path, [("prefer-binary", "")], PIP_NO_CACHE_DIR="1")
    assert settings.only_for_pip() == ["prefer-binary"]
