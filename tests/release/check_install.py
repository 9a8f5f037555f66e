"""`make test-install`: each package installs beside a torch that is already there, and passes the audit."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.release.builds import ROOT, audit, copy_checkout, run

PINNED = ("--constraint", ROOT / "constraints.txt")
OLDEST = ("--constraint", ROOT / "constraints-oldest.txt")
NEWEST = ()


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


def installed_versions(venv):
    listing = run(venv / "bin/pip", "list", "--format=json", cwd=venv, capture=True)
    return {package["name"]: package["version"] for package in json.loads(listing)}


def install(venv, *arguments, env=()):
    run(venv / "bin/pip", "install", "--quiet", "--no-compile", *arguments, cwd=venv, env=env)


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv", cwd=tmp_path)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")  # gigabytes, which pytest would keep


def test_the_packages_hold_their_types_and_licence(packages):
    with zipfile.ZipFile(packages["wheel"]) as wheel, tarfile.open(packages["sdist"]) as sdist:
        for names in (wheel.namelist(), sdist.getnames()):
            for ending in ("rlkernels/py.typed", "rlkernels/_C.pyi", "/LICENSE"):
                assert any(name.endswith(ending) for name in names), ending
        assert all(name.startswith("rlkernels") for name in wheel.namelist())


@pytest.mark.parametrize(
    ("kind", "constraints"),
    [("git", OLDEST), ("git", NEWEST), ("wheel", OLDEST), ("sdist", PINNED)],
    ids=["git, oldest", "git, newest", "wheel, oldest", "sdist, pinned"],
)
def test_an_install_changes_nothing_that_was_there_and_passes_the_audit(packages, venv, kind, constraints):
    install(venv, *constraints, "torch", "numpy")
    before = installed_versions(venv)
    install(venv, packages[kind])
    after = installed_versions(venv)
    assert before.items() <= after.items() and not [name for name in after.keys() - before if "triton" in name]

    # Without a backend by name, and with the warning of a fallback as an error.
    program = "import torch, rlkernels as rk; rk.dppo_mask(*torch.zeros(3, 5)); print(rk._C.__file__)"
    module = run(venv / "bin/python", "-W", "error::RuntimeWarning", "-c", program, cwd=venv, capture=True)
    assert module.startswith(str(venv))
    audit(venv / "bin/rlkernels", cwd=venv, batches=sorted(ROOT.glob("tests/data/run/*.npz")))


def test_an_install_without_a_compiler(packages, venv):
    install(venv, *PINNED, "--no-cache-dir", packages["sdist"], env={"CXX": "an-absent-compiler"})
    program = "import torch, rlkernels as rk; assert rk.dppo_mask(*torch.zeros(3, 5)).all()"
    used = subprocess.run([venv / "bin/python", "-I", "-c", program], capture_output=True, text=True, check=True)
    assert "Install g++" in used.stderr


def test_an_editable_install_is_found_from_beside_a_clone_of_the_same_name(venv, tmp_path):
    clone = copy_checkout(tmp_path / "rlkernels")
    install(venv, "--no-deps", "--editable", clone, env={"RLKERNELS_BUILD_CPP": "0"})
    program = "import importlib.util; print(importlib.util.find_spec('rlkernels').origin)"
    found = run(venv / "bin/python", "-c", program, cwd=tmp_path, capture=True)
    assert found.strip() == str(clone / "rlkernels/__init__.py")
