"""A wheel of this folder, installed in a new environment that sees nothing of the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import treadle
from harness import device, reuse_objects

pytestmark = pytest.mark.devices("cpu")

ROOT = Path(__file__).resolve().parents[2]


def package_files(package: Path) -> set[Path]:
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in files if path.suffix != ".so"}


def build_is_current() -> bool:
    built = Path(treadle._core.__file__).stat().st_mtime
    folders = ("adapters", "cmake", "include", "kernels", "python/bindings", "src")
    return all(x.stat().st_mtime < built for folder in folders for x in (ROOT / folder).rglob("*"))


@pytest.mark.timeout(900, method="thread")
def test_the_installed_package_is_whole_and_runs_outside_the_checkout(tmp_path: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # Otherwise the wheel takes the command that built Python, whose flags no object here has.
    variables.setdefault("CXX", "c++")

    def output(*command: str | Path) -> str:
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    objects = device.BUILD if build_is_current() else tmp_path / "none"
    launcher = f"{sys.executable};-IS;{reuse_objects.__file__};{objects}"
    setting = f"cmake.define.CMAKE_CXX_COMPILER_LAUNCHER={launcher}"
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, "--config-settings", setting)
    (wheel,) = tmp_path.glob("treadle-*.whl")
    assert wheel.stat().st_size < 15e6

    variables["PATH"] = ""  # From here on there is no compiler.
    output(*install, "--no-index", wheel)

    package = Path(output(python, "-c", "import treadle; print(treadle.__file__)").strip()).parent
    assert package.is_relative_to(tmp_path)
    assert package_files(package) == package_files(ROOT / "python" / "treadle")
    assert treadle.__version__ in output(python.with_name("treadle"), "--version")

    output(*install, "numpy")
    assert "engine: cpu\n" in output(python, ROOT / "examples" / "python" / "attention.py")
