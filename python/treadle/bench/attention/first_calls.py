"""Run as a program: times a process's first two kernels, and prints what it found as JSON."""

import json
import time

import torch

import treadle
from treadle.bench.attention.work import Work


def first_call_milliseconds(size: int) -> float:
    inputs = Work(1, 1024, 8, 2, size, causal=True).inputs("cuda", seed=0)
    out = torch.empty_like(inputs["q"])
    torch.cuda.synchronize()
    start = time.perf_counter()
    treadle.attention(**inputs, out=out)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


if __name__ == "__main__":
    times = {"first": first_call_milliseconds(64), "next": first_call_milliseconds(128)}
    print(json.dumps(times | treadle.kernel_counts()._asdict()))
