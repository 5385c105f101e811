"""`pip install` of this folder, in a new environment that sees nothing of the checkout."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import treadle

pytestmark = pytest.mark.devices("cpu")

ROOT = Path(__file__).resolve().parents[2]


def package_files(package: Path) -> set[Path]:
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in files if path.suffix != ".so"}


@pytest.mark.timeout(900, method="thread")
def test_the_installed_package_is_whole_and_runs_outside_the_checkout(tmp_path: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def output(*command: str | Path) -> str:
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    # The other tests run the optimised code, which takes twice as long to build.
    output(*install, ROOT, "--config-settings", "cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0")

    package = Path(output(python, "-c", "import treadle; print(treadle.__file__)").strip()).parent
    assert package.is_relative_to(tmp_path)
    assert package_files(package) == package_files(ROOT / "python" / "treadle")
    assert treadle.__version__ in output(python.with_name("treadle"), "--version")

    output(*install, "numpy")
    assert "engine: cpu\n" in output(python, ROOT / "examples" / "python" / "attention.py")
