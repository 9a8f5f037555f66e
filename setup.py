"""Builds the C++ module. It links no libtorch, so one build serves every torch version.

A GPU needs no C++, so the module is left out where no working compiler is found. RLKERNELS_BUILD_CPP=1 makes that an
error, and RLKERNELS_BUILD_CPP=0 always leaves it out. An error in the module's own sources is never ignored.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext, has_flag
from setuptools import setup
from setuptools.errors import CCompilerError, ExecError, OptionError, PlatformError

AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
X86_UNIT_FLAGS = {"isa_avx2.cpp": ["-mavx2", "-mfma"], "isa_avx512.cpp": AVX512}
# Each is built only if the compiler knows its last flag.
BFLOAT16_UNIT_FLAGS = {
    "isa_avx512_bf16.cpp": [*AVX512, "-mavx512bf16"],
    "isa_amx.cpp": [*AVX512, "-mamx-tile", "-mamx-bf16"],
    "isa_neon_bf16.cpp": ["-march=armv8.2-a+bf16"],
}
# Apple's Clang ships no OpenMP; the kernels then run on the calling thread.
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]
# These follow the user's CFLAGS, so that no environment can change a rounding.
EXACT_ARITHMETIC = ["-fno-fast-math", "-ffp-contract=off"]
# What the module needs of a machine: a C++ compiler with vector extensions, Python's headers and OpenMP.
PROBE = """
#include <Python.h>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif
typedef float Lanes __attribute__((vector_size(16)));
"""


class BuildWithUnitFlags(build_ext):
    """Gives each instruction set's flags to its own unit alone, and leaves out the units of another architecture."""

    def targets_x86(self) -> bool:
        """Asks the compiler, since a cross build runs on another machine than its result."""
        command = [*self.compiler.compiler_so_cxx, "-dM", "-E", "-x", "c++", "-"]
        return "__x86_64__" in subprocess.check_output(command, input="", text=True).split()

    def has_toolchain(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(PROBE)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-std=c++17", *OPENMP])
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=OPENMP, target_lang="c++")
            except (CCompilerError, ExecError, PlatformError, OSError) as error:
                self.warn(f"no working C++ compiler, so rlkernels is built without its CPU kernels: {error}")
                return False
        return True

    def run(self) -> None:
        self.builds_in_place = self.inplace  # setuptools clears that flag while it builds
        super().run()

    def build_extensions(self) -> None:
        (module,) = self.extensions
        wanted = os.environ.get("RLKERNELS_BUILD_CPP", "")
        if wanted not in ("", "0", "1"):
            raise OptionError(f"RLKERNELS_BUILD_CPP must be 0 or 1; got {wanted!r}")
        if wanted == "0" or (wanted == "" and not self.has_toolchain()):
            module.optional = True
            # What an earlier build left may not match these sources.
            Path(self.get_ext_fullpath(module.name)).unlink(missing_ok=True)
            if self.builds_in_place:
                Path(self.get_ext_filename(module.name)).unlink(missing_ok=True)
            return

        units = dict(X86_UNIT_FLAGS) if (is_x86 := self.targets_x86()) else {}
        for name, flags in BFLOAT16_UNIT_FLAGS.items():
            if is_x86 != ("neon" in name) and has_flag(self.compiler, flags[-1]):
                units[name] = flags
                module.define_macros.append((f"RLK_HAS_{Path(name).stem.upper()}", None))
        left_out = {*X86_UNIT_FLAGS, *BFLOAT16_UNIT_FLAGS} - units.keys()
        module.sources = [source for source in module.sources if Path(source).name not in left_out]
        compile_unit = self.compiler._compile
        # `--debug` serves the sanitizers, with which -O3 compiles for many minutes.
        optimization = ["-O1", "-g1"] if self.debug else ["-O3"]

        def compile_with_flags(obj, source, extension, arguments, flags, preprocessor):
            unit_flags = units.get(Path(source).name, [])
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
