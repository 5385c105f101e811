"""The tools with which the quick build compiles several sources as one."""

import subprocess
from pathlib import Path

import pytest

from harness import process

pytestmark = pytest.mark.devices("cpu")

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def source(private: str, public: str = "", namespace: str = "a") -> str:
    unnamed = f"namespace {{\n{private}\n}}  // namespace\n"
    return f"namespace {namespace} {{\n{unnamed}{public}\n}}  // namespace {namespace}\n"


def write(folder: Path, texts: list[str]) -> list[str]:
    paths = [folder / f"{index}.cpp" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return list(map(str, paths))


@pytest.mark.parametrize(
    ("first", "second", "groups"),
    [
        (source("int f(int x) { return x; }"), source("int g(long x) { return x; }"), 1),
        (source("int f(int x) { return x; }"), source("int f(long x) { return x; }"), 2),
        (source("int f(int x) { return x; }"), source("", "int g() { return f(1); }"), 2),
        (source("int f(int x) { return x; }"), source("", "int g() { return x.f; }  // f"), 1),
        (source("struct T {};"), source("struct T {};", namespace="b"), 1),
        (source("enum E { kOne };"), source("constexpr int kOne = 1;"), 2),
        (source("using enum E;"), source("using enum F;"), 2),
        ("#define WIDTH 32\n" + source(""), source(""), 2),
    ],
)
def test_sources_are_joined_only_if_their_private_names_stay_apart(
    tmp_path: Path, first: str, second: str, groups: int
) -> None:
    printed = process.output("-IS", str(TOOLS / "join.py"), *write(tmp_path, [first, second]))
    assert len(printed.splitlines()) == groups


def compile_joined(folder: Path, texts: list[str]) -> subprocess.CompletedProcess[str]:
    joined = folder / "Unity" / "joined.cxx"
    joined.parent.mkdir()
    joined.write_text("".join(f'#include "{path}"\n' for path in write(folder, texts)))
    command = f"c++ -MD -MT joined.o -MF {folder}/joined.d -o {folder}/joined.o -c {joined}"
    return process.python("-IS", str(TOOLS / "compile_joined.py"), "c++", *command.split())


def test_sources_that_clash_are_compiled_apart_into_one_object(tmp_path: Path) -> None:
    texts = [
        "static int x = 3; int three() { return x; }",
        "static int x = 4; int three(); int main() { return 10 * three() + x; }",
    ]
    assert "compiled 2 sources apart" in compile_joined(tmp_path, texts).stdout
    subprocess.run(["c++", "joined.o", "-o", "program"], cwd=tmp_path, check=True)
    assert subprocess.call(tmp_path / "program") == 34
    rules = (tmp_path / "joined.d").read_text()
    assert "0.cpp" in rules and "1.cpp" in rules


def test_an_error_of_one_source_fails_the_joined_file(tmp_path: Path) -> None:
    result = compile_joined(tmp_path, ["int x;", "int y = undeclared;"])
    assert result.returncode != 0
    assert "1.cpp:1:9: error" in result.stderr


@pytest.mark.parametrize(
    ("given", "output", "used"),
    [("-O3", "plan.o", "-Og"), ("-O3", "cpu/plan.o", "-O3"), ("-O3 -O0", "plan.o", "-O3 -O0")],
)
def test_the_host_level_replaces_only_full_optimisation_outside_the_cpu_engines(
    given: str, output: str, used: str
) -> None:
    arguments = f"-Og c++ echo {given} -o {output} -c plan.cpp".split()
    printed = process.output("-IS", str(TOOLS / "compile_joined.py"), *arguments)
    assert printed.startswith(f"{used} -o {output} -c plan.cpp")
