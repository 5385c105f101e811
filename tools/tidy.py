"""Runs clang-tidy on every C++ source of a configured build, and on the kernels."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("adapters", "benchmarks", "examples", "python", "src", "tests")
# The build's commands are GCC's, with flags that Clang may not know.
TOLERANCE = ("-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument")


def host_jobs(build: Path) -> list[list[str]]:
    commands = json.loads((build / "compile_commands.json").read_text())
    sources = {Path(command["file"]).resolve() for command in commands}
    ours = [path for path in sources if any(path.is_relative_to(ROOT / x) for x in FOLDERS)]
    extra = [f"--extra-arg={flag}" for flag in TOLERANCE]
    return [[str(path), "-p", str(build), *extra] for path in sorted(ours)]


def kernel_job(build: Path) -> list[str]:
    """Kernels are checked as host C++, with the emulator's headers in place of the inline PTX."""
    kernels = ROOT / "kernels"
    headers = sorted(path.relative_to(kernels) for path in kernels.rglob("*.cuh"))
    source = build / "all_kernels.cpp"
    source.write_text("".join(f"#include <{header}>\n" for header in headers))
    emulator = ROOT / "tests" / "emulator" / "device"
    flags = ["-std=c++20", f"-I{emulator}", f"-I{kernels}", "-include", str(emulator / "prelude.h")]
    # A kernel is one translation unit, so its headers may hold definitions.
    checks = [f"--config-file={ROOT / '.clang-tidy'}", "--checks=-misc-definitions-in-headers"]
    return [str(source), *checks, "--", *flags]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("only", nargs="*", help="check only paths that contain one of these")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    args = parser.parse_args()

    def passes(job: list[str]) -> bool:
        command = [args.clang_tidy, "--quiet", *job]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    jobs = [kernel_job(args.build), *host_jobs(args.build)]
    jobs = [job for job in jobs if not args.only or any(part in job[0] for part in args.only)]
    print(f"clang-tidy: checking {len(jobs)} sources", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        failures = list(pool.map(passes, jobs)).count(False)
    print(f"clang-tidy: {failures} of {len(jobs)} sources have findings")
    return 1 if failures or not jobs else 0


if __name__ == "__main__":
    sys.exit(main())
