import pytest

from gpubus.model.emulated_gpus import EmulatedGpu, as_offered, parse_emulated_gpus
from gpubus.model.errors import InputError

GIB = 2**30


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (0, []),
        (2, [(None, None)] * 2),
        ("1X24g", [(24 * GIB, None)]),
        ("2x24G:V100", [(24 * GIB, "V100")] * 2),
        ("1:K80", [(None, "K80")]),
        (" 1x8G : RTX  3090 , 1 ", [(8 * GIB, "RTX 3090"), (None, None)]),
    ],
)
def test_a_group_of_emulated_gpus_may_have_a_size_and_a_model(text, gpus):
    assert list(parse_emulated_gpus(text)) == gpus


@pytest.mark.parametrize(
    "text",
    ["", "V100", "2:", "2x:V100", "2xV100", "2:V100:24G", "2:V100,", "2:a\x1b[2J", "1000,1000"],
)
def test_doubtful_emulated_gpus_are_refused(text):
    with pytest.raises(InputError):
        parse_emulated_gpus(text)


def test_a_size_is_not_taken_for_the_name_of_a_model():
    with pytest.raises(InputError, match="has a size where the model belongs"):
        parse_emulated_gpus("2:24G")


def test_a_host_numbers_its_groups_in_order():
    gpus = as_offered("box", [EmulatedGpu(model="V100"), EmulatedGpu()])
    assert [(gpu.index, gpu.model) for gpu in gpus] == [(0, "V100"), (1, "emulated")]
    assert all(gpu.emulated for gpu in gpus)
