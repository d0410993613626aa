import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubus.messages.bundles import BUNDLE_BYTES, BUNDLE_FRAMES, bundled, frames_in
from gpubus.messages.codec import BadFrame


@given(st.lists(st.sampled_from([1, 1, 1, 40_000, 70_000]), max_size=8), st.integers(0, 600))
def test_frames_come_out_whole_and_in_order(sizes, small):
    frames = [
        msgpack.packb({"n": n, "x": bytes(size)}) for n, size in enumerate(sizes + [0] * small)
    ]
    bundles = [frames_in(message) for message in bundled(frames)]
    assert [frame for bundle in bundles for frame in bundle] == frames
    assert all(len(each) == 1 or sum(map(len, each)) <= BUNDLE_BYTES for each in bundles)
    assert len(bundles) <= len(sizes) + 1 + small // BUNDLE_FRAMES


@pytest.mark.parametrize("items", [[], [1], [b"x", "x"], [[b"x"]], [b"x"] * (BUNDLE_FRAMES + 1)])
def test_any_other_list_is_refused(items):
    with pytest.raises(BadFrame, match="neither a frame nor a bundle"):
        frames_in(msgpack.packb(items))
