"""capflow works outside its checkout."""

import os
import subprocess
import sys

import pytest

import capflow


def pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps", "--no-build-isolation"], check=True
    )


@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_an_installed_copy_builds_official_coco_captions(repository, real_data, tmp_path, origin):
    if origin == "wheel":
        pip("wheel", repository, "-w", tmp_path)
        (source,) = tmp_path.glob("*.whl")
    elif (repository / ".git").exists():
        source = f"git+{repository.as_uri()}"
    else:
        pytest.skip("needs a git clone")
    pip("install", source, "--target", tmp_path / "site")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import capflow; print(capflow.__file__)"], **outside)
    assert where.startswith(str(tmp_path))
    captions = real_data / "captions/coco_val2017/captions_val2017.json"
    summary = subprocess.check_output([tmp_path / "site/bin/capflow", "build", captions, "-o", "val"], **outside)
    dataset = capflow.open(tmp_path / "val")
    assert (len(dataset.images), len(dataset.captions)) == (5000, 25014) and "warning" not in summary
