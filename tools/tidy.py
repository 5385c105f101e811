"""Runs clang-tidy on every C++ source of a configured build, and on the kernels.

clang-tidy spends most of its time in system headers. So a plugin keeps the checks out of them, and
a folder's sources are joined and parsed as one, with the private names that they share made
distinct. A source that draws a message there is checked again without those that passed, and fails
only if it fails alone. Findings in headers count at once.
"""

import argparse
import bisect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from compile_joined import parts_of
from join import TYPE, UNNAMED_NAMESPACE, USING, VALUE_OR_ALIAS

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("adapters", "benchmarks", "examples", "python", "src", "tests")
EMULATOR = ROOT / "tests" / "emulator" / "device"
# The flags of the build that change what a source means. The others may be GCC's alone.
MEANINGFUL_FLAG = re.compile(r"-I|-isystem|-D|-U|-std=")
ERROR = re.compile(r"^(?=(?:.*:\d+:\d+: )?error: )", re.MULTILINE)
# A macro between sources makes readability-duplicate-include forget the includes so far.
SEPARATOR = "#define TREADLE_NEXT_SOURCE\n#undef TREADLE_NEXT_SOURCE\n"
INNER_NAMESPACE = re.compile(r"^namespace (?:\w+::)*(\w+) \{\nnamespace \{$", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]
    options: tuple[str, ...] = ()


def host_sources(build: Path) -> list[Source]:
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace(" -isystem ", " -isystem"))
        for path in parts_of(Path(entry["file"]).resolve()):
            if any(path.is_relative_to(ROOT / folder) for folder in FOLDERS):
                sources[path] = Source(path, tuple(filter(MEANINGFUL_FLAG.match, words)))
    return [sources[path] for path in sorted(sources)]


def kernel_source(build: Path) -> Source:
    """Kernels are checked as host C++, with the emulator's headers in place of the inline PTX."""
    kernels, path = ROOT / "kernels", build.resolve() / "all_kernels.cpp"
    headers = sorted(header.relative_to(kernels) for header in kernels.rglob("*.cuh"))
    path.write_text("".join(f"#include <{header}>\n" for header in headers))
    flags = ("-std=c++20", f"-I{EMULATOR}", f"-I{kernels}", "-include", str(EMULATOR / "prelude.h"))
    # A kernel is one translation unit, so its headers may hold definitions.
    return Source(path, flags, ("--checks=-misc-definitions-in-headers",))


def batches(sources: list[Source]) -> list[list[Source]]:
    def key(source: Source) -> object:
        # A macro before the includes configures them, and a header is read only once.
        macros = re.findall("#define .*", source.path.read_text().partition("#include")[0])
        if source.options or macros:
            return (*source.options, *macros)
        parts = source.path.relative_to(ROOT).parts
        standard = [flag for flag in source.flags if flag.startswith("-std=")]
        return (*parts[: 2 if parts[0] == "tests" else 1], *standard)

    groups = defaultdict(list)
    # The names that a `using enum` brings would reach every later source.
    for source in sorted(sources, key=lambda x: len(USING.findall(x.path.read_text()))):
        groups[key(source)].append(source)
    return sorted(groups.values(), key=len, reverse=True)


def movable_text(path: Path) -> str:
    """Return a source's text, with the includes of its neighbours made absolute."""

    def absolute(include: re.Match[str]) -> str:
        neighbour = path.parent / include[1]
        return f'#include "{neighbour}"' if neighbour.exists() else include[0]

    return re.sub(r'#include "([^"\n]+)"', absolute, path.read_text()) + "\n" + SEPARATOR


def with_distinct_names(texts: list[str]) -> list[str]:
    """Number the names of unnamed namespaces that could clash. A wrong guess only costs a run."""
    private = ["".join(UNNAMED_NAMESPACE.findall(text)) for text in texts]
    counts = Counter(name for text in private for name in set(VALUE_OR_ALIAS.findall(text)))
    # GoogleTest looks this one up.
    del counts["PrintTo"]
    renamed = []
    for index, (text, own) in enumerate(zip(texts, private, strict=True)):
        # A function may be an overload of a header's, so it keeps its name if it can.
        shared = [name for name in VALUE_OR_ALIAS.findall(own) if counts[name] > 1]
        qualifiers = "".join(rf"\b{space}::|" for space in INNER_NAMESPACE.findall(text))
        for name in {*shared, *TYPE.findall(own)}:
            text = re.sub(rf'({qualifiers}(?<![.>:/"]))\b{name}\b', rf"\1{name}_{index}", text)
            # Inherited constructors.
            text = re.sub(rf"\b({name}_{index})::{name}\b", r"\1::\1", text)
        renamed.append(text)
    return renamed


def with_plugin(program: str, build: Path) -> list[str]:
    """Return the command for clang-tidy, with tidy_scope.cpp if clang's headers are installed."""
    binary = Path(shutil.which(program) or program).resolve()
    headers, source = binary.parent.parent / "include", ROOT / "tools" / "tidy_scope.cpp"
    if not all((headers / folder).is_dir() for folder in ("clang/AST", "llvm/ADT")):
        print(f"clang-tidy: much slower without clang's and LLVM's headers in {headers}")
        return [program]
    plugin = build.resolve() / f"tidy_scope-{int(binary.stat().st_mtime)}.so"
    if not plugin.exists() or plugin.stat().st_mtime < source.stat().st_mtime:
        flags = ["-std=c++17", "-shared", "-fPIC", "-fno-rtti", f"-isystem{headers}"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", plugin], check=True)
    return [program, f"--load={plugin}"]


def run_tidy(program: list[str], source: Source) -> str:
    """Return what clang-tidy has to say if it fails, and otherwise nothing."""
    command = [*program, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *source.options]
    command += [str(source.path), "--", "-ferror-limit=0", *source.flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    return f"{result.stdout}{result.stderr}{source.path}: status {result.returncode}\n"


def sort_out(output: str, joined: Path, texts: list[str]) -> tuple[str, set[int]]:
    """Return the findings in headers, and the sources to check again."""
    ends = list(accumulate(text.count("\n") for text in texts))
    everything = set(range(len(texts)))
    messages = ERROR.split(output)[1:]
    if not messages or not output.endswith("status 1\n"):
        return "", everything
    in_headers, suspects = "", set()
    for message in messages:
        lines = re.findall(rf"^{re.escape(str(joined))}:(\d+):", message, re.MULTILINE)
        if lines:
            # The notes name the other party to a clash. The later one moves out.
            suspects.add(bisect.bisect_left(ends, max(map(int, lines))))
        elif "[clang-diagnostic-error]" in message:
            return "", everything
        else:
            in_headers += "".join(message.splitlines(keepends=True)[:3])
    return in_headers, suspects


def check(program: list[str], batch: list[Source]) -> tuple[str, list[list[Source]]]:
    """Return the findings, and the batches that remain to be checked."""
    if len(batch) == 1:
        return run_tidy(program, batch[0]), []
    texts = with_distinct_names([movable_text(source.path) for source in batch])
    flags = tuple(dict.fromkeys(flag for source in batch for flag in source.flags))
    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder) / "joined.cpp"
        joined.write_text("".join(texts))
        output = run_tidy(program, Source(joined, flags))
    if not output:
        return "", []
    findings, suspects = sort_out(output, joined, texts)
    if len(suspects) < len(batch):
        return findings, [[batch[index] for index in sorted(suspects)]] if suspects else []
    return "", [batch[: len(batch) // 2], batch[len(batch) // 2 :]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("only", nargs="*", help="check only paths that contain one of these")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    args = parser.parse_args()

    sources = [kernel_source(args.build), *host_sources(args.build)]
    sources = [x for x in sources if not args.only or any(y in str(x.path) for y in args.only)]
    print(f"clang-tidy: checking {len(sources)} sources", flush=True)
    program = with_plugin(args.clang_tidy, args.build)
    failures = runs = 0
    with ThreadPoolExecutor(args.jobs) as pool:
        running = {pool.submit(check, program, batch) for batch in batches(sources)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for findings, remaining in (future.result() for future in done):
                print(findings, end="", flush=True)
                failures, runs = failures + bool(findings), runs + 1
                running |= {pool.submit(check, program, batch) for batch in remaining}
    print(f"clang-tidy: {failures} of {runs} runs have findings")
    return 1 if failures or not sources else 0


if __name__ == "__main__":
    sys.exit(main())
