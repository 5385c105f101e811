"""Runs the suite on the device that TREADLE_TEST_DEVICE names: cpu, emulator or cuda."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from functools import partialmethod
from importlib.util import find_spec

import pytest

# Imports make millions of objects and little garbage. Collections resume once tests are collected.
gc.disable()

import torch  # noqa: E402

pytest.register_assert_rewrite("harness")

# An editable install of another checkout would hide this checkout's package.
sys.meta_path[:] = [x for x in sys.meta_path if type(x).__module__ != "_editable_skbc_treadle"]

from harness import device, green  # noqa: E402
from treadle import _frameworks  # noqa: E402

device.set_environment()
# It halves the attention kernels to compile. The tests that count compiles remove it.
os.environ.setdefault("TREADLE_TEST_LOAD_LATE", "1")
if device.NAME != "cuda":
    # Tests run side by side, and PyTorch's threads spin while they wait for a busy core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # The reference makes many large temporaries. Memory that malloc keeps costs no page faults.
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)

collect_ignore_glob = [] if find_spec("onnxruntime") else ["test_onnx*.py"]
# XLA cannot run on the emulator, and runs on a GPU only through a plugin.
if device.NAME == "emulator" or not find_spec("jax_plugins" if device.NAME == "cuda" else "jax"):
    collect_ignore_glob.append("test_jax*.py")

DEADLINE_SECONDS = {"cuda": 30, "cpu": 300, "emulator": 600}[device.NAME]
if device.GREEN_SMS:
    # The references get those few SMs too.
    DEADLINE_SECONDS *= 4


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "devices(*names): collect the test on these devices only")
    config.addinivalue_line("markers", "hopper: collect the test only where the sm90 engines run")


def pytest_report_header() -> str:
    return f"treadle test device: {device.NAME}"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept, dropped = [], []
    for item in items:
        has_engine = device.ENGINE == "sm90" or item.get_closest_marker("hopper") is None
        if has_engine and all(device.NAME in mark.args for mark in item.iter_markers("devices")):
            kept.append(item)
        else:
            dropped.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept

    # A thread that waits for a hung kernel ignores signals, so the deadline ends the process.
    seconds = config.getoption("timeout") or DEADLINE_SECONDS
    for item in items:
        if item.get_closest_marker("timeout") is None:
            item.add_marker(pytest.mark.timeout(seconds, method="thread"))


def pytest_collection_finish(session: pytest.Session) -> None:
    """Starts CUDA and cuBLAS before the first test's deadline runs."""
    # Spares every later garbage collection the objects that the imports made.
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000)
    if device.NAME == "cuda" and not session.config.option.collectonly:
        torch.set_num_threads(2)
        ones = torch.ones(2, 8, 8, dtype=torch.float64, device="cuda")
        (ones @ ones).softmax(-1).sum().item()


def pytest_runtest_teardown() -> None:
    """Ends an xdist worker whose kernel faulted, since every later test in it would fail too."""
    if device.NAME == "cuda" and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


if device.GREEN_SMS:

    @pytest.fixture(autouse=True)
    def _green_context(
        monkeypatch: pytest.MonkeyPatch, request: pytest.FixtureRequest
    ) -> Iterator[None]:
        # Inductor's code sets the device, which would make its primary context current.
        monkeypatch.setattr(torch._C, "_cuda_setDevice", lambda _: None, raising=False)
        if device.NAME == "cuda":
            # PyTorch makes all its streams at once, in the context that is current.
            with green.current(device.GREEN_SMS):
                torch.cuda.Stream()
        # These runtimes work in the primary context, whichever is current.
        if request.path.name.startswith(("test_jax", "test_onnx")):
            yield
            return
        # A context is current to one thread, so backward passes must stay on this one.
        with green.current(device.GREEN_SMS), torch.autograd.set_multithreading_enabled(False):
            yield


@pytest.fixture(autouse=True)
def _captures_beside_jax(monkeypatch: pytest.MonkeyPatch) -> None:
    """A thread of JAX polls its streams, which would spoil a capture that binds all threads."""
    if device.NAME == "cuda" and "jax" in sys.modules:
        start = partialmethod(torch.cuda.graph.__init__, capture_error_mode="thread_local")
        monkeypatch.setattr(torch.cuda.graph, "__init__", start)


@pytest.fixture(autouse=True)
def _dirty_workspace(monkeypatch: pytest.MonkeyPatch) -> None:
    """Fills with poison every workspace that Treadle takes from PyTorch."""
    adapter = type(_frameworks.framework_of(torch.Tensor))
    allocate = vars(adapter)["workspace"]
    monkeypatch.setattr(adapter, "workspace", lambda *arguments: allocate(*arguments).fill_(-1))


@pytest.fixture(scope="session")
def pool() -> Iterator[object]:
    """Processes that form a group, for the tests of treadle.distributed."""
    from harness import distributed, ranks

    with ranks.Ranks(max(distributed.SIZES), distributed.ON_GPU) as processes:
        yield processes
