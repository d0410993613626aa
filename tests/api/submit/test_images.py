"""How `image` is read at submit, and what becomes of a file that it names."""

import pytest

from gpubus.api.submit.batch import describe_job
from gpubus.model.errors import InputError


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/code").mkdir(parents=True)
    (tmp_path / "project/code/net.sif").touch()
    monkeypatch.chdir(tmp_path / "project/code")
    return tmp_path / "project"


def described(**options):
    batch = describe_job(["true"], options)
    return batch.specs[0].image, list(batch.include)


def test_a_file_in_the_folder_goes_along_and_any_other_is_the_hosts(project):
    assert described(image=project / "code/net.sif") == ("net.sif", ["/net.sif"])
    assert described(image="oci-archive:../net") == (f"oci-archive:{project}/net", [])
    assert described(image="images/net.sif", data="images") == ("images/net.sif", [])


def test_a_projects_default_is_from_its_own_folder_and_can_be_overridden(project):
    (project / ".gpubus.toml").write_text('image = "code/net.sif"')
    (project / "code/requirements.txt").write_text("numpy")
    assert described()[0] == "net.sif"
    assert described(image="")[0] == described(requirements="requirements.txt")[0] == ""


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": "missing.sif"}, "no such file here"),
        ({"image": 3}, "an image's name or path"),
        ({"image": "ubuntu", "requirements": "requirements.txt"}, "does not go with --image"),
    ],
)
def test_an_image_that_cannot_work_is_refused(project, options, words):
    (project / "code/requirements.txt").write_text("numpy")
    with pytest.raises(InputError, match=words):
        described(**options)
