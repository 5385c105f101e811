"""Runs a script or a module in which `import cudnn` gives `treadle.cudnn`."""

import runpy
import sys
from pathlib import Path

from treadle.cudnn import install

_USAGE = "usage: python -m treadle.cudnn (script.py | -m module) [arguments]"


def main() -> None:
    arguments = sys.argv[1:]
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[1:] if is_module else arguments
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(_USAGE)
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        # Python puts a script's folder where it has put the current one.
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
