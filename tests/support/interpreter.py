"""Takes repeated work out of Triton's interpreter."""

from tests.support.targets import KERNELS, TRITON


def patch_the_language_once_a_launch():
    """The interpreter swaps `triton.language` for its own at a launch, and again at each call of a jit function.

    The repeats change nothing, and in kernels that are made of small functions they take much of the time.
    """
    if not (TRITON in KERNELS and TRITON.interpreted):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    def patch_once(function):
        visible = frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)
        if visible in patched:
            return None
        patched.add(visible)
        return patch(function)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
