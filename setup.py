"""Builds the C++ module. It links no libtorch, so one build serves every torch version."""

import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import setup

X86_UNIT_FLAGS = {
    "isa_avx2.cpp": ["-mavx2", "-mfma"],
    "isa_avx512.cpp": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
}
# Apple's Clang ships no OpenMP; the kernels then run on the calling thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# These follow the user's CFLAGS, so that no environment can change a rounding.
EXACT_ARITHMETIC = ["-fno-fast-math", "-ffp-contract=off"]


class BuildWithUnitFlags(build_ext):
    """Gives each instruction set's flags to its own unit alone, and leaves out the units of another architecture."""

    def targets_x86(self) -> bool:
        """Asks the compiler, since a cross build runs on another machine than its result."""
        command = [*self.compiler.compiler_so_cxx, "-dM", "-E", "-x", "c++", "-"]
        return "__x86_64__" in subprocess.check_output(command, input="", text=True).split()

    def build_extensions(self) -> None:
        if not self.targets_x86():
            for module in self.extensions:
                module.sources = [source for source in module.sources if Path(source).name not in X86_UNIT_FLAGS]
        compile_unit = self.compiler._compile
        # `--debug` serves the sanitizers, with which -O3 compiles for many minutes.
        optimization = ["-O1", "-g1"] if self.debug else ["-O3"]

        def compile_with_flags(obj, source, extension, arguments, flags, preprocessor):
            unit_flags = X86_UNIT_FLAGS.get(Path(source).name, [])
            compile_unit(obj, source, extension, arguments, [*flags, *optimization, *unit_flags], preprocessor)

        self.compiler._compile = compile_with_flags
        super().build_extensions()


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "rlkernels._C",
            sources("*.cpp"),
            depends=sources("*.h"),
            include_dirs=["csrc"],
            cxx_std=17,
            extra_compile_args=["-Wall", "-Wextra", *EXACT_ARITHMETIC, *OPENMP],
            extra_link_args=OPENMP,
        )
    ],
    cmdclass={"build_ext": BuildWithUnitFlags},
)
