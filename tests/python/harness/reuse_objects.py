"""A compiler launcher that copies an object from another build, if the same command made it there.

Usage: reuse_objects.py OTHER_BUILD COMPILER ARGUMENTS... The other build must be up to date.
"""

import json
import os
import re
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path


def comparable(command: list[str], build: Path) -> list[str]:
    """Drops what differs between builds and does not reach the object."""

    def version(folder: re.Match[str]) -> str:
        header = Path(folder[0], "include", "nanobind", "nanobind.h").read_text()
        return str(re.findall(r"#define NB_VERSION_\w+ +(\d+)", header))

    words = [os.path.realpath(command[0])]
    for before, word in pairwise(command):
        if word not in ("-MD", "-MT", "-MF") and before not in ("-MT", "-MF"):
            words.append(re.sub(r"/.*-packages/nanobind", version, word.replace(str(build), "")))
    return words


def is_made_alike(output: str, command: list[str], other: Path) -> bool:
    database = other / "compile_commands.json"
    if not database.exists() or not (other / output).exists():
        return False
    return any(
        comparable(shlex.split(entry["command"]), other) == comparable(command, Path.cwd())
        for entry in json.loads(database.read_text())
        if f" -o {output} " in entry["command"]
    )


def main() -> None:
    other, command = Path(sys.argv[1]), sys.argv[2:]
    output = command[command.index("-o") + 1]
    if not is_made_alike(output, command, other):
        # The other tests run the optimised code, which takes twice as long to build.
        os.execvp(command[0], [*command, "-O0"])
    if output.endswith(".gch"):
        # A precompiled header remembers the paths of its own build. Copied objects need none, and
        # the compiler passes over an empty one.
        Path(output).write_bytes(b"")
    else:
        shutil.copyfile(other / output, output)


if __name__ == "__main__":
    main()
