"""`make test-sanitizers`: the C++ backend's tests under AddressSanitizer and UBSan. Needs GCC on Linux."""

from tests.release.builds import build_copy, require_tools, run, run_cpp_tests

SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
# Checks by a call, and none of each inlined temporary's scope, keep the build of the vector code to seconds.
COMPACT = "--param asan-instrumentation-with-call-threshold=0 -fno-sanitize-address-use-after-scope"


def test_the_sanitizers_report_nothing(tmp_path):
    require_tools("g++", packages="g++")
    # Python's own flags, which these replace, may hide signed overflow with -fwrapv.
    flags = {"CXXFLAGS": f"{SANITIZE} {COMPACT} -D_GLIBCXX_ASSERTIONS", "LDFLAGS": SANITIZE}
    module = build_copy(tmp_path, "--debug", CXX="g++", **flags).read_bytes()
    assert b"__asan_load" in module and b"__ubsan_handle_add_overflow" in module

    # Python is not built with ASan, which must come first and can intercept exceptions only if libstdc++ is loaded.
    libraries = (f"-print-file-name={name}" for name in ("libasan.so", "libstdc++.so"))
    preload = " ".join(run("g++", library, cwd=tmp_path, capture=True).strip() for library in libraries)
    # Python and torch free little at exit; test_long_run.py looks for leaks instead.
    options = {
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    run_cpp_tests(tmp_path, {"LD_PRELOAD": preload, **options})
