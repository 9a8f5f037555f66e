"""`make test-aarch64`: cross-compiles the C++ module for Arm, and runs it under QEMU with Arm's Python and torch.

Needs Debian or Ubuntu, whose package sources supply that Python. Nothing is installed outside pytest's folder.
"""

import sys

from tests.release.builds import audit, build_copy, require_tools, run

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Later releases for Arm need gigabytes of CUDA libraries in order to load.
TORCH = "torch==2.10.0"
# An emulator is too slow for all the tests. The audit covers every op, and these their edges.
TESTS = [
    "tests/backends/test_exact_math.py",
    "tests/backends/test_bit_for_bit.py::test_every_objective_on_every_pair_of_extreme_inputs",
    "tests/backends/test_bit_for_bit.py::test_every_half_value_is_widened_and_every_tie_rounded_as_torch_does",
    "tests/ops/head/test_token_logprobs.py",
    "tests/ops/head/test_topk_divergence.py",
    "tests/ops/tree/test_tree_attention.py",
]


def unpack_arm_python(root):
    state = root / "apt"
    for folder in ("lists", "archives"):
        (state / folder / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Debug::NoLocking": 1}
    settings |= {"Dir::State": state, "Dir::State::status": state / "status", "Dir::Cache": state}
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    run(*apt, "update", cwd=root)
    packages = (f"python{VERSION}", f"libpython{VERSION}-dev", "libgomp1", "libstdc++6")
    run(*apt, "install", "--download-only", "--no-install-recommends", *packages, cwd=root)
    for package in state.glob("archives/*.deb"):
        run("dpkg-deb", "--extract", package, root, cwd=root)


def install_arm_packages(site):
    platforms = ("--platform=manylinux_2_28_aarch64", "--platform=manylinux2014_aarch64", "--only-binary=:all:")
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts")
    pip += ("--target", site, *platforms)
    run(*pip, "hypothesis", "numpy", "pytest", "rich", "filelock", "typing-extensions", "sympy", cwd=site.parent)
    # pip would choose torch's requirements by this machine's architecture.
    run(*pip, "--no-deps", TORCH, cwd=site.parent)


def test_an_arm_build_passes_the_audit_and_the_tests(tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    require_tools(compiler, "qemu-aarch64", "apt-get", packages="g++-aarch64-linux-gnu qemu-user")
    root, site, copy = tmp_path / "root", tmp_path / "site", tmp_path / "copy"
    unpack_arm_python(root)
    install_arm_packages(site)
    build_copy(
        copy,
        CXX=compiler,
        CXXFLAGS=f"-Werror -I{root}/usr/include/python{VERSION} -idirafter {root}/usr/include",
        LDCXXSHARED=f"{compiler} -shared",
        SETUPTOOLS_EXT_SUFFIX=".so",
    )

    # This model of CPU has no pointer authentication or SVE, which QEMU emulates slowly.
    python = ("qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, root / f"usr/bin/python{VERSION}")
    env = {"PYTHONPATH": str(site), "PYTHONHOME": str(root / "usr"), "OMP_NUM_THREADS": "2"}
    report = audit(*python, "-m", "rlkernels", cwd=copy, env=env)
    assert [target["instruction_set"] for target in report["targets"]] == ["baseline"]
    run(*python, "-m", "pytest", "-q", "-k", "cpu-baseline and not two_to_the_31", *TESTS, cwd=copy, env=env)
