"""`treadle doctor` and `treadle cache`."""

import re
import sys
from pathlib import Path

import pytest
import torch

import treadle
from harness import device, process
from harness.case import Case
from harness.check import check
from treadle import _cli

# A new process that imports PyTorch is slow on a busy machine.
pytestmark = pytest.mark.timeout(300, method="thread")
on_cpu = pytest.mark.devices("cpu")
on_gpu = pytest.mark.devices("emulator", "cuda")

COMMAND = ("-m", "treadle")
COMPILE_A_KERNEL = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from harness.case import Case
from harness.check import run
run(Case().arguments())
"""


@on_cpu
def test_version() -> None:
    assert process.output(*COMMAND, "--version") == f"treadle {treadle.__version__}\n"


@on_cpu
@pytest.mark.parametrize("arguments", [(), ("mend",), ("cache", "burn")], ids=str)
def test_a_wrong_command_prints_the_usage(arguments: tuple[str, ...]) -> None:
    result = process.python(*COMMAND, *arguments)
    assert result.returncode == 2
    assert result.stderr.startswith("usage: treadle")


@on_cpu
def test_bench_has_its_own_help() -> None:
    assert process.output(*COMMAND, "bench", "--help").startswith("usage: treadle bench")


@on_cpu
@pytest.mark.parametrize(
    ("subject", "variable"),
    [("driver", "TREADLE_CUDA_DRIVER"), ("nvrtc", "TREADLE_NVRTC"), ("cache", "TREADLE_CACHE_DIR")],
)
def test_doctor_names_a_problem_and_its_remedy(subject: str, variable: str, tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    impossible = str(tmp_path / "file" / "inside")
    result = process.python(*COMMAND, "doctor", **{variable: impossible})
    assert result.returncode == 1
    report = re.search(rf"^PROBLEM +{subject} .*(\n +.*)+", result.stdout, re.M)
    assert report is not None
    assert impossible in report[0]
    assert re.fullmatch(r"\s+remedy +\S.*", report[1])


@on_cpu
def test_doctor_finds_nvrtc_in_a_wheel() -> None:
    """PyTorch depends on that wheel."""
    assert re.search(r"^ok +nvrtc .*/nvidia/", process.python(*COMMAND, "doctor").stdout, re.M)


@on_gpu
def test_doctor_passes_a_working_machine(tmp_path: Path) -> None:
    printed = process.output(*COMMAND, "doctor", TREADLE_CACHE_DIR=str(tmp_path))
    assert set(re.findall(r"^ok +(\w+)", printed, re.M)) == {"driver", "gpu", "nvrtc", "cache"}


@on_cpu
def test_an_empty_cache(tmp_path: Path) -> None:
    printed = process.output(*COMMAND, "cache", TREADLE_CACHE_DIR=str(tmp_path))
    assert printed == f"0 kernels (0.0 KiB) in {tmp_path}\n"


@on_gpu
def test_cache_lists_and_clears_only_kernels(tmp_path: Path) -> None:
    cache = {"TREADLE_CACHE_DIR": str(tmp_path)}
    (tmp_path / "notes.txt").write_text("not a kernel")
    process.output("-c", COMPILE_A_KERNEL, **cache)

    kernel, total = process.output(*COMMAND, "cache", "list", **cache).splitlines()
    assert ("sm_90a" if device.ENGINE == "sm90" else f"sm_{device.CAPABILITY}") in kernel.split()
    assert Path(kernel.split()[-1]).is_file()
    assert total.startswith("1 kernel ")

    assert process.output(*COMMAND, "cache", "clear", **cache).startswith("Removed 1 kernel ")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@on_gpu
def test_a_warmed_cache_spares_a_gpu_the_compiler(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    # No other test has this kernel in memory. The program needs no PyTorch, and no driver.
    program = """
import numpy, treadle
q, k = numpy.ones((1, 70, 2, 24), "float16"), numpy.ones((1, 150, 2, 24), "float16")
out, lse = treadle.attention(q, k, k, softcap=9, return_lse=True)
assert treadle.last_engine() != "cpu" and not out.any()
"""
    sms = torch.cuda.get_device_properties().multi_processor_count if device.NAME == "cuda" else 4
    gpu = ("--gpu", f"sm_{device.CAPABILITY}", "--sms", str(device.GREEN_SMS or sms))
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    command = (*COMMAND, "cache", "warm", *gpu, sys.executable, "-c", program)
    printed = process.output(*command, TREADLE_CUDA_DRIVER=str(tmp_path / "absent.so"))
    assert printed.startswith("Added 1 kernel for sm_")

    before = treadle.kernel_counts()
    check(Case(d=24, dtype=torch.float16, softcap=9))
    assert treadle.kernel_counts() == (before.compiled, before.loaded_from_disk + 1)


@on_cpu
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--gpu v100 true", "must be one of a100, "),
        ("--gpu sm_75 --sms 40 true", "needs sm_80 or later"),
        ("--gpu sm_89 true", "needs --sms"),
        ("--gpu L4 --sms 59 true", "must be from 2 to 58"),
        ("--gpu l4", "name the program"),
        ("--gpu l4 ./absent", "cannot run ./absent"),
        ("--gpu l4 -- false", "false ended with status 1"),
    ],
)
def test_warming_fails_with_a_reason(
    arguments: str, words: str, capsys: pytest.CaptureFixture[str]
) -> None:
    assert _cli.main(["cache", "warm", *arguments.split()]) == 1
    assert words in capsys.readouterr().err
