"""What importing the package does, and does not do."""

from pathlib import Path

import pytest

from harness import device, process

# A new process that imports PyTorch is slow on a busy machine.
pytestmark = pytest.mark.timeout(300, method="thread")

# Prints the engine that a forked child used. `before` runs in the parent.
FORK = """
import os, numpy, treadle

def run():
    x = {array}
    assert (treadle.attention(x, x, x) == 1).all()

{before}
if os.fork() == 0:
    run()
    print(treadle.last_engine(), flush=True)
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
CPU_ARRAY = "numpy.ones((2, 256, 4, 64), 'float16')"
GPU_ARRAY = "__import__('torch').ones(2, 256, 4, 64, device='cuda').half()"


def test_importing_loads_no_cuda_library_and_no_array_library() -> None:
    printed = process.output(
        "-c", "import sys, treadle; print(*sys.modules); print(open('/proc/self/maps').read())"
    )
    modules, mappings = printed.split("\n", 1)
    assert "treadle._core" in modules.split()
    assert not {"torch", "numpy", "treadle.bench"} & set(modules.split())
    for library in ("libcuda", "libnvrtc", "libtreadle_emulator"):
        assert library not in mappings


@pytest.mark.devices("cpu", "cuda")
def test_a_child_forked_after_the_import_can_run() -> None:
    script = FORK.format(array=GPU_ARRAY if device.NAME == "cuda" else CPU_ARRAY, before="")
    assert process.output("-c", script) == f"{device.ENGINE}\n"


@pytest.mark.devices("cpu")
def test_a_child_forked_after_the_cpu_threads_started_can_run() -> None:
    script = FORK.format(array=CPU_ARRAY, before="run()")
    assert process.output("-c", script, TREADLE_NUM_THREADS="3") == "cpu\n"


@pytest.mark.devices("cpu")
def test_the_cpu_needs_no_driver_and_no_pytorch(tmp_path: Path) -> None:
    script = f"""
import sys
sys.modules["torch"] = None
import numpy, treadle
x = {CPU_ARRAY}
print(treadle.last_engine(), treadle.attention(x, x, x).min(), treadle.last_engine())
print(treadle.kernel_counts())
"""
    printed = process.output("-c", script, TREADLE_CUDA_DRIVER=str(tmp_path / "absent.so"))
    assert printed == "None 1.0 cpu\nKernelCounts(compiled=0, loaded_from_disk=0)\n"
