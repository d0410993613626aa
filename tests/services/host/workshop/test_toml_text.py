"""The TOML that gpubus writes for pixi says what was meant."""

import tomllib

from hypothesis import given
from hypothesis import strategies as st

from gpubus.services.host.workshop.launch.packages.toml_text import toml_text

VALUES = st.recursive(
    st.text() | st.booleans() | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), VALUES, max_size=3))
def test_any_text_in_a_key_or_a_value_is_read_back_as_it_was(document):
    assert tomllib.loads(toml_text(document)) == document


def test_a_table_has_the_plain_title_by_which_pixi_knows_a_manifest():
    assert toml_text({"workspace": {"name": "job"}}) == '[workspace]\nname = "job"\n'
