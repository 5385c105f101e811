"""Gives this package the name `cudnn`."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from treadle._errors import Error


class _Aliases(MetaPathFinder, Loader):
    """Makes `cudnn.x` the same module as `treadle.cudnn.x`, where Python would load a second."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("cudnn.") and importlib.util.find_spec(f"treadle.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"treadle.{module.__name__}")


def install() -> None:
    """Make `import cudnn` give this module for the rest of the process.

    Call it before anything imports NVIDIA's package of that name.
    """
    package = sys.modules["treadle.cudnn"]
    if sys.modules.setdefault("cudnn", package) is not package:
        raise Error(
            "another module named cudnn is imported already; call treadle.cudnn.install() sooner, "
            "or start the program with `python -m treadle.cudnn`"
        )
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
