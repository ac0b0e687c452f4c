"""Tells whose code a file is from its path alone, since it may be from another machine."""

import functools
import re

from opscope.recording.vocabulary import Owner

_FRAMEWORK = re.compile(
    r"/(site|dist)-packages/(tensorflow(_core)?|tf_keras|torch|jax|jaxlib)/|(^|/)tensorflow/(python|core)/"
    r"|(^|/)__autograph_generated_file\w*\.py$"
)
_LIBRARY = re.compile(r"/(site|dist)-packages/")
# A name in angle brackets is generated code, unless it is what someone typed at a prompt or into a notebook.
_PYTHON = re.compile(r"/lib(64)?/python\d[\d.]*t?/|/[Pp]ython\d*/Lib/|(^|/)<(?!stdin|ipython-input|python-input)[^/]*$")


@functools.lru_cache(maxsize=4096)
def owner_of(path: str) -> Owner:
    path = path.replace("\\", "/")
    if _FRAMEWORK.search(path):
        return Owner.FRAMEWORK
    if _LIBRARY.search(path):
        return Owner.LIBRARY
    return Owner.PYTHON if _PYTHON.search(path) else Owner.USER
