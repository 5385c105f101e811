"""Runs the chosen suites and reports them."""

import argparse
import contextlib
import faulthandler
import functools
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from tqdm import tqdm

import treadle
from treadle.bench import (
    conv,
    conv1d,
    delta_accuracy,
    delta_rule,
    floor,
    matmul,
    moe,
    native_sparse,
    norm,
    onnx_decode,
    pointwise,
    quantization,
    report,
    scaling,
    selection,
    sparse,
)
from treadle.bench.attention import (
    accuracy,
    activations,
    cache,
    decode,
    few_tiles,
    in_jax,
    low_precision,
    masked,
    overhead,
    score_functions,
    speed,
    training,
    wide,
)
from treadle.bench.frontend import attention_rows, rope
from treadle.bench.frontend import norms as frontend_norms
from treadle.bench.frontend import pointwise as frontend_pointwise
from treadle.bench.results import Result, Row, estimate_absent_peers, first_line
from treadle.bench.rowwise import speed as rowwise

# Each holds one row's tensors, of up to a few gigabytes.
_COMPILING_THREADS = 8
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Suite:
    rows: Callable[[argparse.Namespace], list[Row]]
    needs_gpu: bool = True
    # Whether the rows are samples of one quantity, so that a mean and a chart make sense.
    comparable: bool = True
    # A suite that runs whenever this one does, and has its own summary.
    sequel: str | None = None
    # Lines to print under the table.
    remarks: Callable[[Sequence[Result]], list[str]] = lambda _: []


SUITES = {
    "listed": Suite(speed.listed_rows),
    "random": Suite(speed.random_rows),
    "features": Suite(speed.feature_rows),
    "few-tiles": Suite(few_tiles.rows),
    "score-functions": Suite(score_functions.rows),
    "accuracy": Suite(accuracy.rows, needs_gpu=False),
    "overhead": Suite(overhead.rows, comparable=False),
    "cpu": Suite(speed.cpu_rows, needs_gpu=False),
    "train": Suite(training.listed_rows, sequel="train-features"),
    "train-features": Suite(training.feature_rows),
    "train-random": Suite(training.random_rows),
    "train-few-tiles": Suite(functools.partial(few_tiles.rows, backward=True)),
    "deterministic": Suite(training.deterministic_rows, remarks=training.slowdown),
    "train-accuracy": Suite(accuracy.gradient_rows, needs_gpu=False),
    "train-memory": Suite(training.memory_rows),
    "jax": Suite(in_jax.rows),
    "fp8": Suite(low_precision.listed_rows),
    "fp8-random": Suite(low_precision.random_rows),
    "fp8-converted": Suite(low_precision.converted_rows, comparable=False),
    "decode": Suite(decode.listed_rows, remarks=floor.remarks),
    "decode-random": Suite(decode.random_rows, remarks=floor.remarks),
    "decode-lengths": Suite(decode.length_rows, remarks=floor.remarks),
    "cache": Suite(cache.rows, comparable=False, remarks=floor.remarks),
    "cache-prefill": Suite(cache.prefill_rows, comparable=False),
    "append": Suite(rowwise.append_rows, remarks=floor.remarks),
    "merge": Suite(rowwise.merge_rows, remarks=floor.remarks),
    "onnx": Suite(onnx_decode.rows, comparable=False, remarks=onnx_decode.remarks),
    "wide": Suite(wide.listed_rows),
    "wide-random": Suite(wide.random_rows),
    "mla": Suite(wide.latent_rows, remarks=floor.remarks),
    "mla-random": Suite(wide.random_latent_rows, remarks=floor.remarks),
    "wide-train": Suite(training.wide_rows),
    "wide-train-random": Suite(training.wide_random_rows),
    "sparse": Suite(sparse.listed_rows),
    "sparse-random": Suite(sparse.random_rows),
    "mask-plans": Suite(masked.plan_rows),
    "block-sparse": Suite(masked.block_rows),
    "hstu": Suite(masked.hstu_rows, remarks=floor.remarks),
    "masks-random": Suite(masked.random_rows, remarks=floor.remarks),
    "conv": Suite(conv.listed_rows, remarks=conv.dense_mean),
    "conv-resnet": Suite(conv.resnet_rows, remarks=conv.total_time),
    "conv-fused": Suite(conv.fused_rows),
    "conv-prologues": Suite(conv.prologue_rows),
    "conv-random": Suite(conv.random_rows),
    "conv1d": Suite(conv1d.listed_rows, remarks=floor.remarks),
    "conv1d-kinds": Suite(conv1d.kind_rows, remarks=floor.remarks),
    "conv1d-random": Suite(conv1d.random_rows, remarks=floor.remarks),
    "norm": Suite(norm.listed_rows, remarks=floor.remarks),
    "norm-widths": Suite(norm.width_rows, remarks=floor.remarks),
    "norm-kinds": Suite(norm.kind_rows, remarks=floor.remarks),
    "norm-random": Suite(norm.random_rows, remarks=floor.remarks),
    "pointwise": Suite(pointwise.listed_rows, remarks=floor.remarks),
    "pointwise-random": Suite(pointwise.random_rows, remarks=floor.remarks),
    "frontend-norms": Suite(frontend_norms.rows, remarks=floor.remarks),
    "frontend-pointwise": Suite(frontend_pointwise.rows, remarks=floor.remarks),
    "frontend-rope": Suite(rope.rows, remarks=floor.remarks),
    "matmul": Suite(matmul.listed_rows),
    "matmul-random": Suite(matmul.random_rows),
    "matmul-types": Suite(matmul.type_rows),
    "moe": Suite(moe.listed_rows),
    "moe-train": Suite(moe.training_rows),
    "moe-random": Suite(moe.random_rows),
    "moe-fp8": Suite(moe.fp8_rows),
    "quantize": Suite(quantization.conversion_rows, remarks=floor.remarks),
    "matmul-quantized": Suite(quantization.product_rows),
    "matmul-prologues": Suite(matmul.prologue_rows),
    "delta": Suite(delta_rule.listed_rows, remarks=floor.remarks),
    "delta-variants": Suite(delta_rule.variant_rows, remarks=delta_rule.variant_costs),
    "delta-decode": Suite(delta_rule.decode_rows, remarks=floor.remarks),
    "delta-accuracy": Suite(delta_accuracy.rows, comparable=False),
    "delta-random": Suite(delta_rule.random_rows, remarks=floor.remarks),
    "frontend-attention": Suite(attention_rows.listed_rows),
    "frontend-attention-random": Suite(attention_rows.random_rows),
    "frontend-attention-small": Suite(attention_rows.small_rows),
    "scaling": Suite(scaling.rows, comparable=False, remarks=scaling.remarks),
    "top-k": Suite(selection.top_k_rows, remarks=floor.remarks),
    "indexer": Suite(selection.indexer_rows, remarks=floor.remarks),
    "indexer-random": Suite(selection.random_indexer_rows),
    "nsa": Suite(native_sparse.rows),
    "lmsd": Suite(selection.lmsd_rows, remarks=floor.remarks),
}


def _share_thread_count() -> int:
    """Give Treadle's CPU engine and PyTorch the same number of threads."""
    threads = int(os.environ.setdefault("TREADLE_NUM_THREADS", str(torch.get_num_threads())))
    torch.set_num_threads(threads)
    return threads


def _setting(args: argparse.Namespace) -> dict[str, object]:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": f"{platform.machine()}, {_share_thread_count()} threads",
        "treadle": treadle.__version__,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version() if torch.cuda.is_available() else None,
        "rounds": args.rounds,
        "seed": args.seed,
    }


@contextlib.contextmanager
def _deadline(seconds: int) -> Iterator[None]:
    """End the process if the block lasts too long. Nothing less frees it from a hung kernel."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=_STANDARD_ERROR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _compile_ahead(rows: list[Row]) -> None:
    """Compile on several cores before anything is timed. A row that fails here fails again."""
    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        for row in rows:
            if row.warm_up is not None:
                pool.submit(row.warm_up)


def run_row(row: Row) -> Result:
    result = Result(row.name)
    try:
        torch.cuda.empty_cache()
        with torch.no_grad():
            row.fill(result)
    except Exception as error:
        result.error = first_line(error)
    return result


def _refuse(message: str) -> int:
    print(f"treadle bench: {message}", file=sys.stderr)
    return 2


def _save_activations(args: argparse.Namespace) -> int:
    try:
        activations.save(activations.record(args.model), args.save_activations)
    except (ImportError, OSError, ValueError) as error:
        return _refuse(f"cannot record {args.model}: {first_line(error)}")
    print(f"saved the activations of {args.model} in {args.save_activations}")
    return 0


def _is_asked_for(row: str, args: argparse.Namespace) -> bool:
    return not args.rows or any(text in row for text in args.rows)


def _print_setting(setting: Mapping[str, object]) -> None:
    print("; ".join(f"{key} {value}" for key, value in setting.items() if value is not None))


def _print_suite(name: str, results: Sequence[Result]) -> None:
    table = report.table(name, results, with_summary=SUITES[name].comparable)
    print("", table, *SUITES[name].remarks(results), sep="\n", flush=True)


def _finish(args: argparse.Namespace, setting: Mapping[str, object], suites: report.Suites) -> int:
    if args.chart is not None:
        from treadle.bench import chart

        comparable = {name: rows for name, rows in suites.items() if SUITES[name].comparable}
        chart.write(args.chart, str(setting["gpu"] or setting["cpu"]), comparable)
    return int(any(result.error for results in suites.values() for result in results))


def _report_saved(args: argparse.Namespace) -> int:
    try:
        setting, saved = report.read_json(args.from_json)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return _refuse(f"cannot read results from {args.from_json}: {first_line(error)}")
    names = args.suites or [name for name in saved if name in SUITES]
    if absent := [name for name in names if name not in saved]:
        return _refuse(f"{args.from_json} holds {', '.join(saved)}, but not {', '.join(absent)}")
    suites = {name: [x for x in saved[name] if _is_asked_for(x.name, args)] for name in names}
    _print_setting(setting)
    for name, results in suites.items():
        _print_suite(name, results)
    if args.json is not None:
        report.write_json(args.json, setting, suites)
    return _finish(args, setting, suites)


def run(args: argparse.Namespace) -> int:
    for path in (args.json, args.chart, args.save_activations):
        if path is not None and not path.parent.is_dir():
            return _refuse(f"cannot write {path}: there is no folder {path.parent}")
    if args.chart is not None and args.chart.suffix not in (".png", ".svg", ".pdf"):
        return _refuse(f"--chart is {args.chart}, but must end in .png, .svg or .pdf")
    if args.save_activations is not None:
        return _save_activations(args)
    if args.from_json is not None:
        return _report_saved(args)
    has_gpu = torch.cuda.is_available()
    chosen = {}
    asked = args.suites or ["listed" if has_gpu else "cpu"]
    for name in dict.fromkeys(x for first in asked for x in (first, SUITES[first].sequel) if x):
        if SUITES[name].needs_gpu and not has_gpu:
            return _refuse(f"{name} needs a GPU, and PyTorch finds none; try cpu or accuracy")
        rows = SUITES[name].rows(args)
        if kept := [x for x in rows if _is_asked_for(x.name, args)]:
            chosen[name] = kept
    if not chosen:
        return _refuse(f"no row's name holds any of {args.rows}")
    return _run_suites(args, chosen)


def _run_suites(args: argparse.Namespace, chosen: dict[str, list[Row]]) -> int:
    setting = _setting(args)
    _print_setting(setting)
    suites: dict[str, list[Result]] = {}
    for name, rows in chosen.items():
        results = suites[name] = []
        with _deadline(args.timeout):
            _compile_ahead(rows)
        try:
            for row in tqdm(rows, desc=name, unit="row", leave=False, disable=None):
                with _deadline(args.timeout):
                    results.append(run_row(row))
                estimate_absent_peers(results)
                if args.json is not None:
                    report.write_json(args.json, setting, suites)
        finally:
            _print_suite(name, results)
    return _finish(args, setting, suites)
