"""`treadle bench`: Treadle against every peer that can be imported."""

import argparse
import importlib.util
import sys
from pathlib import Path

_SUITES = (
    "listed", "random", "features", "score-functions", "accuracy", "overhead", "cpu",
    "train", "train-features", "train-random", "deterministic", "train-accuracy", "train-memory",
    "few-tiles", "train-few-tiles", "fp8", "fp8-random", "fp8-converted", "jax",
    "decode", "decode-random", "decode-lengths", "cache", "cache-prefill",
    "append", "merge", "onnx", "mask-plans", "block-sparse", "hstu", "masks-random",
    "norm", "norm-widths", "norm-kinds", "norm-random", "pointwise", "pointwise-random",
    "frontend-norms", "frontend-pointwise", "frontend-rope",
    "matmul", "matmul-random", "matmul-types", "matmul-prologues",
    "wide", "wide-random", "mla", "mla-random",
    "wide-train", "wide-train-random", "sparse", "sparse-random",
    "conv", "conv-resnet", "conv-fused", "conv-prologues", "conv-random",
    "conv1d", "conv1d-kinds", "conv1d-random",
    "quantize", "matmul-quantized",
    "moe", "moe-train", "moe-random", "moe-fp8",
    "delta", "delta-variants", "delta-decode", "delta-random", "delta-accuracy",
    "frontend-attention", "frontend-attention-random", "frontend-attention-small",
    "scaling",
    "top-k", "indexer", "indexer-random", "lmsd", "nsa",
)  # fmt: skip
_PEERS = (
    "cudnn",
    "fa2",
    "fa3",
    "flash_attn",
    "varlen",
    "flex",
    "torch",
    "compiled",
    "cublas",
    "fla",
    "xla",
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _suite(text: str) -> str:
    # Before Python 3.12, `choices` refuses an empty list of positional arguments.
    if text not in _SUITES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(_SUITES)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options. This does not import PyTorch."""
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite,
        metavar="SUITE",
        help=f"any of {', '.join(_SUITES)} (default: listed, or cpu without a GPU)",
    )
    add("--rows", nargs="+", metavar="TEXT", help="run the rows whose name holds any of these")
    add(
        "--peers",
        nargs="*",
        choices=_PEERS,
        metavar="PEER",
        help=f"any of {', '.join(_PEERS)} (default: the suite's own; flex only if named)",
    )
    add("--engine", default="", help="in the suites that take it: pin an engine, such as sm80")
    add("--rounds", type=_positive, default=6, help="bursts for each contender (default: 6)")
    add(
        "--timeout",
        type=_positive,
        default=600,
        metavar="SECONDS",
        help="exit if a row, or a suite's compiling, lasts longer (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="of the data and the random shapes (default: 0)")
    add("--json", type=Path, metavar="FILE", help="write the results, again after every row")
    add("--chart", type=Path, metavar="FILE", help="draw the results, as .png, .svg or .pdf")
    add("--from-json", type=Path, metavar="FILE", help="report these saved results; run nothing")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="accuracy: a causal language model's hub name or folder (default: %(default)s)",
    )
    add("--save-activations", type=Path, metavar="FILE", help="save the model's Q, K, V and exit")
    add("--activations", type=Path, metavar="FILE", help="accuracy: use this in place of --model")


def run(args: argparse.Namespace) -> int:
    """Run the command. The status is 1 if a row failed, and 2 if the request cannot be served."""
    needed = ["torch", "tqdm", *(["matplotlib"] if args.chart else [])]
    needed += ["jax"] if "jax" in args.suites and args.from_json is None else []
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        print(
            f"treadle bench needs {' and '.join(missing)}: pip install {' '.join(missing)}",
            file=sys.stderr,
        )
        return 2
    from treadle.bench import command

    return command.run(args)
