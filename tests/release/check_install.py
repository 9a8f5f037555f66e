"""`make test-install`: each package installs in a new environment, outside the checkout, and passes the audit."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.release.builds import ROOT, audit, copy_checkout, run

PINNED = ("--constraint", ROOT / "constraints.txt")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """What to give pip. The wheel is built from the sdist."""
    source, dist = copy_checkout(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("dist")
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init", "--quiet"], ["add", "--all"], ["commit", "--message=copy"]):
        run(*git, *command, cwd=source, capture=True)
    run(sys.executable, "-m", "build", "--outdir", dist, cwd=source, capture=True)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


def install_and_audit(folder, *pip_arguments):
    """Returns the version of torch."""
    venv = folder / "venv"
    try:
        run(sys.executable, "-m", "venv", venv, cwd=folder)
        run(venv / "bin/pip", "install", "--quiet", "--no-compile", *pip_arguments, cwd=folder)
        # Without a backend by name, and with the warning of a fallback as an error.
        program = "import torch, rlkernels as rk; rk.dppo_mask(*torch.zeros(3, 5)); print(rk._C.__file__)"
        module = run(venv / "bin/python", "-W", "error::RuntimeWarning", "-c", program, cwd=folder, capture=True)
        assert module.startswith(str(venv))
        return audit(venv / "bin/rlkernels", cwd=folder)["torch"]
    finally:
        shutil.rmtree(venv, ignore_errors=True)  # gigabytes, which pytest would keep


def test_the_packages_hold_their_types_and_licence(packages):
    with zipfile.ZipFile(packages["wheel"]) as wheel, tarfile.open(packages["sdist"]) as sdist:
        for names in (wheel.namelist(), sdist.getnames()):
            for ending in ("rlkernels/py.typed", "rlkernels/_C.pyi", "/LICENSE"):
                assert any(name.endswith(ending) for name in names), ending
        assert all(name.startswith("rlkernels") for name in wheel.namelist())


def test_one_wheel_on_the_pinned_torch_and_on_the_newest(packages, tmp_path):
    assert install_and_audit(tmp_path, *PINNED, packages["wheel"]) != install_and_audit(tmp_path, packages["wheel"])


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_a_build_from_source(packages, tmp_path, kind):
    install_and_audit(tmp_path, *PINNED, packages[kind])
