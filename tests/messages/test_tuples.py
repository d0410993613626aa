import copy
from typing import NamedTuple

import pytest

from gpubus.messages.tuples import Record


@pytest.mark.parametrize("base", [NamedTuple, Record])
def test_a_record_behaves_as_a_named_tuple_does(base):
    class Point(base):
        x: int
        index: int = 2

        def total(self):
            return self.x + self.index

    for _ in range(2):  # The first call is the one that compiles.
        assert (Point(1), Point(index=3, x=1).total()) == ((1, 2), 4)
        with pytest.raises(TypeError, match="'x'"):
            Point()
    point = Point(1)._replace(index=5)
    assert repr(copy.deepcopy(point)) == "Point(x=1, index=5)"
    assert (point._asdict(), Point._field_defaults) == ({"x": 1, "index": 5}, {"index": 2})
    assert Point.__match_args__ == Point._fields == ("x", "index")
    with pytest.raises(AttributeError):
        point.other = 1
