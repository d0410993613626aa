"""How `exclude` is read from Python, from the command line's words and from a project."""

import pytest

from gpubus.api.submit.batch import describe_job
from gpubus.api.submit.project import with_defaults
from gpubus.api.submit.specs import common_spec
from gpubus.model.errors import InputError


@pytest.mark.parametrize("value", ["b, a,", ["a", "b,a"], ("b", "a"), {"a", "b"}])
def test_names_are_split_at_commas_and_sorted(value):
    assert common_spec({"exclude": value}).exclude == ("a", "b")


@pytest.mark.parametrize("value", ["a b", "box[1-3]", 3, [None], {"a": 1}])
def test_what_is_no_hosts_name_is_refused(value):
    with pytest.raises(InputError):
        describe_job(["true"], {"exclude": value})


def test_it_adds_to_a_projects_default_which_a_given_host_drops():
    defaults = {"exclude": "a,b"}
    assert common_spec(with_defaults({"exclude": ["c"]}, defaults)).exclude == ("a", "b", "c")
    assert common_spec(with_defaults({"host": "a"}, defaults)).exclude == ()
