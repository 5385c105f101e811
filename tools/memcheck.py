"""Runs the tests of tests/python/memcheck.txt on a GPU, under compute-sanitizer's memcheck.

It fails unless the sanitizer finds a fault planted for it, finds none in the tests, and the tests
load every kernel. Arguments go to pytest.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "python" / "memcheck.txt"
SUPPORT_MATRIX = ROOT / "build" / "tests" / "support_matrix" / "treadle_support_matrix"
# What the support table's small graphs do not need.
OTHER_KERNELS = """
attention_copy_cache attention_prepare_conversions attention_prepare_fp8 attention_unpack_page_table
sparse_attention_backward_write_sink_gradient treadle_all_gather treadle_conv_totals
treadle_delta_rule_compose treadle_delta_rule_gate_sums treadle_delta_rule_margins
treadle_dropout_mask conv_unfold
"""

# PyTorch's kernels compute the references, and would take most of the time.
OUR_KERNELS = "^(attention|conv|group_table|matmul|pool|sparse_attention|treadle)"
SANITIZER = [
    "compute-sanitizer",
    "--tool=memcheck",
    f"--kernel-name=regex={OUR_KERNELS}",
    "--padding=4096",
    "--show-backtrace=device",
    "--error-exitcode=1",
]
# Each tensor and workspace is then an allocation that ends where it does.
VARIABLES = {
    "PYTHONPATH": str(ROOT / "python"),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "TREADLE_TEST_DEVICE": "cuda",
    "TREADLE_TEST_GUARD_BYTES": "0",
}
READS_PAST_THE_END = """
import torch, treadle
q, k = (torch.ones(1, 70, 1, 64, dtype=torch.bfloat16, device="cuda") for _ in "qk")
k.untyped_storage().resize_(k.nbytes - 16)
treadle.attention(q, k, k, engine="sm80")
torch.cuda.synchronize()
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def sees_a_planted_fault() -> bool:
    command = [*SANITIZER, sys.executable, "-c", READS_PAST_THE_END]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if re.search(r"Invalid __global__ read.*\n.* attention_forward_sm80", result.stdout):
        return True
    print(result.stdout + result.stderr)
    return False


def shipped_kernels() -> set[str]:
    """Returns the entry points for Hopper and for Ampere."""
    sources = output(SUPPORT_MATRIX, "plan-all", "90") + output(SUPPORT_MATRIX, "plan-all", "80")
    planned = re.findall(r"^(\w+)\(const __grid_constant__", sources, re.MULTILINE)
    return {*planned, *OTHER_KERNELS.split()}


def cached_kernels() -> set[str]:
    *rows, _total = output(sys.executable, "-m", "treadle", "cache", "list").splitlines()
    return {row.split()[0] for row in rows}


def find_problem() -> str | None:
    if shutil.which(SANITIZER[0]) is None:
        return "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
    pytest = [sys.executable, "-m", "pytest", "-q", "--timeout=600", f"@{TESTS}", *sys.argv[1:]]
    if subprocess.call([*SANITIZER, *pytest], cwd=ROOT) != 0:
        return "a test failed, or the sanitizer found a fault"
    loaded = cached_kernels()
    if missed := shipped_kernels() - loaded:
        return f"no test of {TESTS.name} loads {', '.join(sorted(missed))}"
    if ignored := [name for name in sorted(loaded) if not re.match(OUR_KERNELS, name)]:
        return f"OUR_KERNELS does not match {', '.join(ignored)}"
    if not sees_a_planted_fault():
        return "the sanitizer missed a read past the end of a tensor"
    print(f"memcheck: no fault in tests that load {len(loaded)} kernels")
    return None


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(VARIABLES, TREADLE_CACHE_DIR=cache)
        problem = find_problem()
    sys.exit(problem and f"memcheck: {problem}")


if __name__ == "__main__":
    main()
