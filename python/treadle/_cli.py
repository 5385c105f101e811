"""The `treadle` command."""

import argparse
import sys
from collections.abc import Sequence

import treadle
from treadle import _core, _warm


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = sys.argv[1:] if argv is None else list(argv)
    args = _parser(with_bench=arguments[:1] == ["bench"]).parse_args(arguments)
    try:
        return int(args.run(args))
    except treadle.Error as error:
        print(f"treadle: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser(with_bench: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="treadle", description=treadle.__doc__)
    parser.add_argument("--version", action="version", version=f"treadle {treadle.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    doctor = commands.add_parser("doctor", help="check the GPU, the driver, NVRTC and the cache")
    doctor.set_defaults(run=_doctor)

    cache = commands.add_parser("cache", help="list, clear or add to the compiled kernels")
    cache.set_defaults(run=_list_cache)
    actions = cache.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="show each kernel (the default)")
    actions.add_parser("clear", help="remove every kernel").set_defaults(run=_clear_cache)
    warm = actions.add_parser("warm", help="compile a program's kernels for a GPU that is absent")
    _warm.add_arguments(warm)
    warm.set_defaults(run=_warm_cache)

    bench_parser = commands.add_parser("bench", help="time attention against installed peers")
    if with_bench:  # Imported late: the other commands should not wait for it.
        from treadle import bench

        bench.add_arguments(bench_parser)
        bench_parser.set_defaults(run=bench.run)
    return parser


def _doctor(_: argparse.Namespace) -> int:
    print(f"treadle {treadle.__version__}, Python {sys.version.split()[0]}")
    findings = _core.diagnose()
    for finding in findings:
        _print_row("ok" if finding.ok else "PROBLEM", finding.subject, finding.detail)
        if not finding.ok:
            _print_row("", "remedy", finding.remedy)
    if all(finding.ok for finding in findings):
        return 0
    print("Arrays on the CPU need none of these.")
    return 1


def _print_row(state: str, subject: str, text: str) -> None:
    label = f"{state:<8} {subject:<7} "
    print(label + text.replace("\n", "\n" + " " * len(label)))


def _list_cache(_: argparse.Namespace) -> int:
    kernels = sorted(_core.list_cache(), key=lambda kernel: (kernel.name, kernel.path))
    width = max((len(kernel.name) for kernel in kernels), default=0)
    for kernel in kernels:
        size = _size(kernel.bytes)
        print(f"{kernel.name:<{width}}  {kernel.architecture}  {size:>10}  {kernel.path}")
    total = _size(sum(kernel.bytes for kernel in kernels))
    print(f"{_count(len(kernels))} ({total}) in {_folder()}")
    return 0


def _clear_cache(_: argparse.Namespace) -> int:
    print(f"Removed {_count(_core.clear_cache())} from {_folder()}")
    if remaining := len(_core.list_cache()):
        print(f"treadle: {_count(remaining)} remain; check the permissions", file=sys.stderr)
        return 1
    return 0


def _warm_cache(args: argparse.Namespace) -> int:
    added = _warm.warm(args.gpu, args.sms, args.command)
    print(f"Added {_count(added)} for {args.gpu} to {_folder()}")
    return 0


def _folder() -> str:
    return _core.cache_directory() or "no folder; set TREADLE_CACHE_DIR to keep kernels on disk"


def _count(kernels: int) -> str:
    return "1 kernel" if kernels == 1 else f"{kernels} kernels"


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
