"""Decodes over an external KV cache in ONNX Runtime: on a GPU if there is one, from a CUDA graph.

Needs `pip install "treadle[onnx]" onnx`.
"""

import sys

import numpy as np
from onnx import TensorProto, helper
from onnxruntime import OrtValue

import treadle.onnx

BATCH, HEADS, SIZE, CAPACITY, STEPS = 2, 4, 64, 256, 8
TOKEN, CACHE = (BATCH, HEADS, 1, SIZE), (BATCH, HEADS, CAPACITY, SIZE)
INPUTS = {"q": TOKEN, "k": TOKEN, "v": TOKEN, "k_cache": CACHE, "v_cache": CACHE}
OUTPUTS = {"out": TOKEN, "k_all": CACHE, "v_all": CACHE}


def make_model() -> bytes:
    """One layer's step in standard operators, as an exporter would write it."""
    nodes = [
        helper.make_node("TensorScatter", ["k_cache", "k", "starts"], ["k_all"], "write_k"),
        helper.make_node("TensorScatter", ["v_cache", "v", "starts"], ["v_all"], "write_v"),
        helper.make_node(
            "Attention", ["q", "k_all", "v_all", "", "", "", "lengths"], ["out"], "attend"
        ),
    ]
    value = helper.make_tensor_value_info
    inputs = [value(name, TensorProto.FLOAT16, dims) for name, dims in INPUTS.items()]
    inputs += [value(name, TensorProto.INT64, [BATCH]) for name in ("starts", "lengths")]
    outputs = [value(name, TensorProto.FLOAT16, dims) for name, dims in OUTPUTS.items()]
    graph = helper.make_graph(nodes, "step", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=12)
    return bytes(model.SerializeToString())


def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    scores = q.astype(np.float64) @ k.swapaxes(2, 3) / np.sqrt(SIZE)
    weights = np.exp(scores) * (np.arange(CAPACITY) < lengths[:, None, None, None])
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ v)


def main() -> int:
    device = "cuda" if "cuda:0" in treadle.onnx.register() else "cpu"
    session = treadle.onnx.session(make_model(), device, cuda_graph=device == "cuda")
    print("Treadle runs:", *sorted(name for _, name in treadle.onnx.taken_nodes(session)))

    # Every tensor keeps its address from step to step, as a CUDA graph needs.
    random = np.random.default_rng(0)
    host: dict[str, np.ndarray] = {
        name: random.normal(size=dims).astype(np.float16) for name, dims in INPUTS.items()
    }
    host |= {"starts": np.array([100, 3]), "lengths": np.array([101, 4])}
    values = {name: OrtValue.ortvalue_from_numpy(x.copy(), device) for name, x in host.items()}
    out = OrtValue.ortvalue_from_shape_and_type(TOKEN, np.float16, device)
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("out", out)
    # An output in its input's memory makes TensorScatter write the new row alone.
    binding.bind_ortvalue_output("k_all", values["k_cache"])
    binding.bind_ortvalue_output("v_all", values["v_cache"])

    error = 0.0
    for _ in range(STEPS):
        host |= {name: random.normal(size=TOKEN).astype(np.float16) for name in "qkv"}
        host |= {"starts": host["lengths"], "lengths": host["lengths"] + 1}
        for name in ("q", "k", "v", "starts", "lengths"):
            values[name].update_inplace(host[name])
        session.run_with_iobinding(binding)

        for name in "kv":
            host[f"{name}_cache"][np.arange(BATCH), :, host["starts"]] = host[name][:, :, 0]
        wanted = reference(host["q"], host["k_cache"], host["v_cache"], host["lengths"])
        error = np.maximum(error, np.abs(out.numpy() - wanted).max())

    for (operator, engine), count in treadle.engine_calls().items():
        print(f"{operator} on {engine}: {STEPS} steps, {STEPS - count} of them replayed")
    print(f"largest error: {error:.1e}")
    return 0 if error < 4e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
