"""A compiler launcher that compiles a joined file's sources one by one if they clash.

Usage: compile_joined.py [--clang=PATH] [-OLEVEL] COMPILER COMMAND..., where Clang replaces the
compiler, and the level replaces -O3 outside the CPU engines. join.py does not read headers, whose
names can clash too. With this a clash costs time, and an error is reported only if the source has
it alone.
"""

import os
import re
import subprocess
import sys
from pathlib import Path


def parts_of(path: Path) -> list[Path]:
    """Return the sources that CMake joined into a file, or else the file itself."""
    if path.parent.name != "Unity":
        return [path]
    return [Path(x).resolve() for x in re.findall(r'#include "([^"]+)"', path.read_text())]


def compile_apart(compiler: str, command: list[str], parts: list[Path]) -> int:
    output_at, source_at = command.index("-o") + 1, command.index("-c") + 1
    output = command[output_at]
    dependencies = Path(command[command.index("-MF") + 1] if "-MF" in command else os.devnull)
    objects, rules = [f"{output}.{index}.o" for index in range(len(parts))], ""
    for part, part_output in zip(parts, objects, strict=True):
        command[source_at], command[output_at] = str(part), part_output
        if status := subprocess.call(command):
            return status
        rules += dependencies.read_text()
    dependencies.write_text(rules)
    return subprocess.call([compiler, "-r", "-nostdlib", "-o", output, *objects])


def takes_host_level(command: list[str]) -> bool:
    output = command[command.index("-o") + 1]
    levels = [word for word in command if word.startswith("-O")]
    # The CPU engines read the precompiled header too.
    return levels[-1:] == ["-O3"] and "cpu" not in output and not output.endswith(".gch")


def main() -> int:
    words = sys.argv[1:]
    clang = words.pop(0).removeprefix("--clang=") if words[0].startswith("--clang=") else None
    level = words.pop(0) if words[0].startswith("-O") else None
    compiler, *command = words
    if clang:
        command[command.index(compiler)] = clang
        # Unlike GCC, it can keep instantiated templates in a precompiled header.
        command += ["-fpch-instantiate-templates", "-Wno-unused-command-line-argument"]
        command.append("-Wno-bitwise-conditional-parentheses")
        # It would read an old precompiled header while making the new one.
        Path(command[command.index("-o") + 1]).unlink(missing_ok=True)
    if level and takes_host_level(command):
        command[command.index("-O3")] = level
        command.append("-Wno-maybe-uninitialized")  # Mostly false without full optimisation.
    parts = parts_of(Path(command[command.index("-c") + 1]))
    if len(parts) == 1:
        os.execvp(command[0], command)
    joined = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if joined.returncode == 0:
        sys.stderr.write(joined.stderr)
        return 0
    status = compile_apart(compiler, command, parts)
    if status == 0:
        reason = next((line for line in joined.stderr.splitlines() if "error" in line), "")
        print(f"note: compiled {len(parts)} sources apart, which is slower. Joined: {reason}")
    return status


if __name__ == "__main__":
    sys.exit(main())
