"""`make test-clang`: Clang builds the C++ module without a warning, and gives the same bits. Needs libomp too."""

import sys

from tests.release.builds import audit, build_copy, require_tools, run_cpp_tests


def test_a_clang_build_passes_the_audit_and_the_tests(tmp_path):
    require_tools("clang++", packages="clang libomp-dev")
    module = build_copy(tmp_path, CXX="clang++", LDCXXSHARED="clang++ -shared", CPPFLAGS="-Werror")
    assert b"clang version" in module.read_bytes()
    audit(sys.executable, "-m", "rlkernels", cwd=tmp_path)
    run_cpp_tests(tmp_path)
