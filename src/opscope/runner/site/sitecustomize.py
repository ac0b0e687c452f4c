"""Found through PYTHONPATH, it reaches the start-up hook in a Python where opscope is not installed.

Any Python under the command runs this, so its first lines suit the oldest. It leaves `sys.path` as it would have been,
and then gives way to the `sitecustomize` that it hides.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]

if os.environ.get("PYTHON_OPSCOPE_LAUNCH") and sys.version_info >= (3, 8) and "opscope" not in sys.modules:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    _spec = PathFinder.find_spec("opscope", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
    if _spec and _spec.loader:
        sys.modules["opscope"] = module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules["opscope"])
        __import__("opscope.runner.startup").runner.startup.arm()

# If there is no other, `site` takes the ImportError to mean that there was none at all.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
