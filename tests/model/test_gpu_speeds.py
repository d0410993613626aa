import pytest

from gpubus.model.gpu_speeds import names_model, speed_by_name


@pytest.mark.parametrize(
    "names",
    [
        ("Tesla V100-SXM2-32GB", "v100", "V100M32"),
        ("NVIDIA GeForce RTX 4090", "4090", "rtx4090", "RTX_4090"),
        ("NVIDIA GeForce GTX 1080 Ti", "1080Ti", "gtx1080ti"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB", "a100_80g"),
        ("NVIDIA H100 PCIe", "H100-PCIE"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA RTX A6000", "A6000"),
        ("NVIDIA RTX 6000 Ada Generation", "6000 Ada"),
        ("NVIDIA A10G", "a10g"),
        ("Tesla K40m", "K40"),
    ],
    ids=lambda names: names[0],
)
def test_a_model_has_one_speed_however_it_is_written(names):
    (speed,) = set(map(speed_by_name, names))
    assert speed > 0


def test_well_known_models_are_in_the_order_that_their_owners_know():
    slowest_first = ["K80", "1080 Ti", "P100", "2080 Ti", "V100", "3090", "A100", "H100 PCIe"]
    slowest_first += ["H100", "H200", "B200"]
    assert sorted(slowest_first, key=speed_by_name) == slowest_first
    assert speed_by_name("V100") == pytest.approx(1)


def test_names_that_are_alike_are_kept_apart():
    alike = ["A10", "A100", "A40", "RTX A4000", "L4", "L40S", "Quadro RTX 6000", "RTX 6000 Ada"]
    alike += ["RTX PRO 6000", "RTX A6000", "RTX 3090", "RTX 3090 Ti"]
    assert len(set(map(speed_by_name, alike)) - {None}) == len(alike)


@pytest.mark.parametrize("name", ["", "emulated", "Graphics Device", "RTX 4090 Laptop GPU"])
def test_no_speed_is_made_up_for_another_name(name):
    assert speed_by_name(name) is None


def test_a_mig_slice_has_its_share_of_the_speed():
    whole = "NVIDIA A100-SXM4-40GB"
    profiles = ["1g.5gb", "1c.3g.20gb", "3g.20gb", "7g.40gb"]
    shares = [speed_by_name(f"{whole} MIG {each}") / speed_by_name(whole) for each in profiles]
    assert shares == pytest.approx([0.14, 0.22, 0.45, 1], abs=0.01)


@pytest.mark.parametrize(
    ("typed", "model", "is_named"),
    [
        ("a100 80gb", "NVIDIA A100-SXM4-80GB", True),
        ("RTX3090", "NVIDIA GeForce RTX 3090", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A100", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", False),
        ("A100 1g.10gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", True),
        ("-", "Tesla T4", False),
    ],
)
def test_the_admin_names_a_model_by_whole_words(typed, model, is_named):
    assert names_model(typed, model) is is_named
