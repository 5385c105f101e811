"""The provider among ONNX Runtime's others: nodes, memory, streams, graphs, threads and exit."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch import Tensor

import treadle
import treadle.onnx
from harness import device, emulator, onnx_models, process, rowwise
from harness.memory import placed, poisoned
from harness.onnx_models import (
    DEVICE,
    assert_close,
    attention_node,
    bound,
    counted,
    decode_inputs,
    decode_nodes,
    expected,
    model_of,
    session_of,
)

on_gpus = pytest.mark.devices("emulator", "cuda")

STEP = {("TensorScatter", rowwise.ENGINE): 1, ("Attention", device.DECODE_ENGINE): 1}


def decode_model(outputs: tuple[str, ...] = ("y", "present_k", "present_v")) -> Any:
    inputs = decode_inputs([0])
    return model_of(decode_nodes(is_causal=1), inputs, dict.fromkeys(outputs, inputs["q"]))


def run_on_host(session: Any, inputs: dict[str, Tensor], options: Any = None) -> dict[str, Tensor]:
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()}, options)
    names = [x.name for x in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, results), strict=True))


def check_step(session: Any, seed: int, options: Any = None) -> None:
    inputs = decode_inputs([seed % 7, 20][: 1 + seed % 2], capacity=30 + seed % 5, seed=seed)
    assert_close(run_on_host(session, inputs, options), expected(decode_nodes(), inputs))


def graph_id(number: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(number))
    return options


class Server:
    """Tensors that stay in place from step to step, with the caches written in place."""

    def __init__(self, starts: list[int]) -> None:
        self.inputs = {name: placed(x) for name, x in decode_inputs(starts).items()}
        self.outputs = {f"present_{x}": self.inputs[f"cache_{x}"] for x in "kv"}
        self.outputs["y"] = poisoned(self.inputs["q"].shape, torch.float16)

    def advance(self, starts: list[int]) -> dict[str, Tensor]:
        """Writes a new token and new lengths, and returns what the step owes."""
        for name, x in decode_inputs(starts, seed=sum(starts) + 1).items():
            if "cache" not in name:
                self.inputs[name].copy_(x)
        return expected(decode_nodes(), self.inputs)


def test_a_decoding_step_is_one_append_and_one_attention() -> None:
    session, server = session_of(decode_model()), Server([3, 17])
    taken = [("Attention", "attend"), ("TensorScatter", "put_k"), ("TensorScatter", "put_v")]
    assert sorted(treadle.onnx.taken_nodes(session)) == taken
    with bound(session, server.inputs, server.outputs) as binding:
        for starts in ([3, 17], [4, 39]):
            wanted = server.advance(starts)
            with counted() as calls:
                session.run_with_iobinding(binding)
            assert_close(server.outputs, wanted)
            assert calls == STEP


@pytest.mark.parametrize("outputs", [("y", "present_k", "present_v"), ("y",)])
def test_threads_share_sessions_whose_shapes_change(outputs: tuple[str, ...]) -> None:
    sessions = [session_of(decode_model(outputs)) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: check_step(sessions[seed % 3 % 2], seed), range(12)))


@pytest.mark.devices("cpu", "cuda")
def test_a_present_is_fed_back_as_the_next_past() -> None:
    rows = {name: torch.randn(1, 2, 6, 32).half() for name in "qkv"}
    whole = expected([attention_node(rows, ["y"], is_causal=1)], rows)["y"]
    inputs = rows | {"past_k": rows["k"], "past_v": rows["v"]}
    outputs = dict.fromkeys(onnx_models.OUTPUTS[:3], rows["q"])
    session = session_of(model_of([attention_node(inputs, outputs, is_causal=1)], inputs, outputs))
    past = [
        onnxruntime.OrtValue.ortvalue_from_numpy(rows[x][:, :, :0].numpy(), DEVICE) for x in "kv"
    ]
    for step in (slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6)):
        binding = session.io_binding()
        for name, x in rows.items():
            binding.bind_cpu_input(name, x[:, :, step].contiguous().numpy())
        for name, value in zip(("past_k", "past_v"), past, strict=True):
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, DEVICE)
        session.run_with_iobinding(binding)
        y, *past = binding.get_outputs()
        assert_close({"y": torch.from_numpy(y.numpy())}, {"y": whole[:, :, step]})
    assert past[0].device_name() == DEVICE
    assert torch.equal(torch.from_numpy(past[1].numpy()), rows["v"])


def test_other_nodes_go_to_the_cpu_provider_and_say_so(capfd: pytest.CaptureFixture[str]) -> None:
    """H64. The caches are constants, and one node is in a branch."""
    inputs = decode_inputs([2, 9])
    constants = {name: inputs.pop(name) for name in ("cache_k", "cache_v")}
    wanted = {"y": -expected(decode_nodes(), inputs | constants)["y"]}
    *writes, attend = decode_nodes()
    attend.output[0] = "seen"

    def branch(node: Any) -> Any:
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT16, None)
        return helper.make_graph([node], node.output[0], [], [result])

    unchanged = branch(helper.make_node("Identity", ["q"], ["unchanged"]))
    nodes = [
        helper.make_node("Neg", ["minus_k"], ["k"]),
        *writes,
        helper.make_node("If", ["go"], ["x"], then_branch=branch(attend), else_branch=unchanged),
        helper.make_node("Neg", ["x"], ["y"]),
        helper.make_node("TensorScatter", ["ids", "id", "starts"], ["new_ids"], "put_ids", axis=1),
    ]
    inputs |= {"minus_k": -inputs.pop("k"), "go": torch.tensor(True)}
    inputs |= {"ids": torch.zeros(2, 12).int(), "id": torch.ones(2, 1).int()}
    like = {"y": inputs["q"], "new_ids": inputs["ids"]}
    session = session_of(model_of(nodes, inputs, like, constants=constants))

    with counted() as calls:
        results = run_on_host(session, inputs)
    assert results.pop("new_ids").nonzero().tolist() == [[0, 2], [1, 9]]
    assert_close(results, wanted)
    assert calls == STEP
    assert {name for _, name in treadle.onnx.taken_nodes(session)} == {"put_k", "put_v", "attend"}
    warning = "Treadle leaves TensorScatter 'put_ids' to another provider: its cache must be"
    assert capfd.readouterr().err.count(warning) == 1


@pytest.mark.devices("cpu")
def test_a_scatter_that_depends_on_its_twin_is_not_joined_to_it() -> None:
    inputs = decode_inputs([2, 9])
    del inputs["v"]
    mean = helper.make_node("ReduceMean", ["present_k", "axes"], ["mean"])
    result = helper.make_tensor_value_info("mean", TensorProto.FLOAT16, None)
    branch = helper.make_graph([mean], "branch", [], [result])
    nodes = decode_nodes()
    nodes.insert(1, helper.make_node("If", ["go"], ["v"], then_branch=branch, else_branch=branch))
    inputs |= {"go": torch.tensor(True), "axes": torch.tensor([2])}
    with counted() as calls:
        results = run_on_host(session_of(model_of(nodes, inputs, {"y": inputs["q"]})), inputs)
    v = expected(nodes[:1], inputs)["present_k"].mean(2, keepdim=True)
    assert_close(results, expected(decode_nodes(), inputs | {"v": v}))
    assert calls["TensorScatter", "cpu"] == 2


@on_gpus
def test_a_graph_replays_with_new_lengths() -> None:
    session = session_of(decode_model(), cuda_graph=True)
    servers = {0: Server([0, 0]), 5: Server([0])}
    with (
        bound(session, servers[0].inputs, servers[0].outputs) as pair,
        bound(session, servers[5].inputs, servers[5].outputs) as single,
        counted() as calls,
    ):
        for number, starts in [(0, [3, 17]), (5, [8]), (0, [39, 0]), (5, [30]), (0, [11, 12])]:
            wanted = servers[number].advance(starts)
            session.run_with_iobinding(single if number else pair, graph_id(number))
            assert_close(servers[number].outputs, wanted)
    assert calls == dict.fromkeys(STEP, 2)


@on_gpus
def test_a_replay_leaves_the_results_of_other_runs_alone() -> None:
    """Its two copies of the caches have the size of what the other run is given."""
    session, server = session_of(decode_model(("y",)), cuda_graph=True), Server([3, 17])
    with bound(session, server.inputs, {"y": server.outputs["y"]}) as binding:
        session.run_with_iobinding(binding)
        other, cache = session.io_binding(), torch.ones(2, 2, 40, 32).half()
        other.bind_cpu_input("cache_k", cache.numpy())
        inputs = decode_inputs([1, 2]) | {"cache_k": cache}
        for name in inputs.keys() - {"cache_k"}:
            other.bind_cpu_input(name, inputs[name].numpy())
        other.bind_output("y", DEVICE)
        session.run_with_iobinding(binding)
        session.run_with_iobinding(other, graph_id(-1))
    y = torch.from_numpy(other.copy_outputs_to_cpu()[0])
    assert_close({"y": y}, expected(decode_nodes(), inputs))


@on_gpus
def test_a_run_that_fails_is_not_replayed() -> None:
    session, server = session_of(decode_model(), cuda_graph=True), Server([3, 17])
    with pytest.raises((Fail, InvalidArgument, RuntimeError), match="bind them all to memory of"):
        check_step(session, 0)
    short = server.inputs | {"lengths": server.inputs["lengths"][:1]}
    refused = pytest.raises(RuntimeError, match="nonpad_kv_seqlen has dims")
    with bound(session, short, server.outputs) as binding, refused:
        session.run_with_iobinding(binding)
    check_step(session, 1, graph_id(-1))
    wanted = server.advance([4, 5])
    with bound(session, server.inputs, server.outputs) as binding:
        session.run_with_iobinding(binding)
    assert_close(server.outputs, wanted)


@pytest.mark.devices("emulator")
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_run_on_a_given_stream_neither_waits_nor_allocates(cuda_graph: bool) -> None:
    session, server = session_of(decode_model(), stream=0, cuda_graph=cuda_graph), Server([3, 17])
    options = onnxruntime.RunOptions()
    if cuda_graph:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with bound(session, server.inputs, server.outputs) as binding:
        session.run_with_iobinding(binding)
        before = [emulator.counter(name) for name in ("synchronizations", "allocations")]
        session.run_with_iobinding(binding, options)
        assert [emulator.counter(name) for name in ("synchronizations", "allocations")] == before
    # The counter has the stream that a launch was captured on, which is the session's own.
    assert (emulator.counter("last_stream") == 0) != cuda_graph


@pytest.mark.devices("emulator")
def test_outgrown_memory_is_freed_but_not_a_graphs() -> None:
    def held() -> int:
        return emulator.counter("allocated_bytes") - emulator.counter("freed_bytes")

    def grow(capacities: range) -> None:
        for capacity in capacities:
            run_on_host(session, decode_inputs([3], capacity=capacity), graph_id(-1))

    session, server = session_of(decode_model(("y",)), cuda_graph=True), Server([3, 17])
    with bound(session, server.inputs, {"y": server.outputs["y"]}) as binding:
        session.run_with_iobinding(binding)
        gc.collect()
        before = held()
        grow(range(83, 514, 43))
        # K and V, before and after their scatters. A row has 128 bytes, and blocks are rounded up.
        in_use = 4 * 513 * 128
        assert in_use <= held() - before <= 1.5 * in_use
        allocations = emulator.counter("allocations")
        grow(range(340, 641, 150))
        assert emulator.counter("allocations") == allocations
        wanted = server.advance([4, 39])
        session.run_with_iobinding(binding)
    assert_close({"y": server.outputs["y"]}, wanted)


@pytest.mark.devices("emulator")
def test_the_second_gpu_is_a_device_of_its_own() -> None:
    assert sorted(treadle.onnx.register()) == ["cpu", "cuda:0", "cuda:1"]
    model, by_name = decode_model().SerializeToString(), [(treadle.onnx.PROVIDER, {"device_id": 1})]
    for session in (
        treadle.onnx.session(model, "cuda:1"),
        onnxruntime.InferenceSession(model, providers=by_name, enable_fallback=0),
    ):
        check_step(session, 1)
        assert emulator.counter("last_device") == 1


@on_gpus
def test_a_result_that_does_not_fit_is_an_error() -> None:
    inputs = dict.fromkeys("qkv", torch.zeros(1, 1, 1 << 20, 8).half())
    outputs = dict.fromkeys(["y", "scores"], inputs["q"])
    session = session_of(model_of([attention_node(inputs, outputs)], inputs, outputs))
    with pytest.raises(Fail, match=f"out of memory for a tensor of {1 << 41} bytes"):
        run_on_host(session, inputs)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("captured_by", [None, "treadle", "torch"])
def test_runs_keep_the_order_of_a_given_stream(captured_by: str | None) -> None:
    stream, server = torch.cuda.Stream(), Server([3, 17])
    own_graph = captured_by == "treadle"
    session = session_of(decode_model(), stream=stream.cuda_stream, cuda_graph=own_graph)
    torch.cuda.synchronize()
    with bound(session, server.inputs, server.outputs) as binding, torch.cuda.stream(stream):
        graph = torch.cuda.CUDAGraph()
        if captured_by == "torch":
            with torch.cuda.graph(graph, stream=stream):
                session.run_with_iobinding(binding)
        for starts in ([3, 17], [39, 0], [20, 21]):
            wanted = server.advance(starts)
            # The right query arrives late.
            q = server.inputs["q"].clone()
            server.inputs["q"].zero_()
            torch.cuda._sleep(20_000_000)
            server.inputs["q"].copy_(q)
            graph.replay() if captured_by == "torch" else session.run_with_iobinding(binding)
            copied = torch.from_numpy(binding.copy_outputs_to_cpu()[-1])
            assert_close({"y": copied}, wanted)
            assert_close(server.outputs, wanted)


@pytest.mark.devices("cpu", "cuda")
def test_a_badly_bound_result_is_refused() -> None:
    session, server = session_of(decode_model()), Server([3, 17])
    q = server.inputs["q"]
    for y, message in [(q, "overlaps"), (server.outputs["y"][:1], "shape")]:
        refused = pytest.raises(RuntimeError, match=message)
        with bound(session, server.inputs, server.outputs | {"y": y}) as binding, refused:
            session.run_with_iobinding(binding)


def test_a_result_outlives_its_session() -> None:
    session, inputs = session_of(decode_model(("y",))), decode_inputs([5])
    binding = session.io_binding()
    for name, x in inputs.items():
        binding.bind_cpu_input(name, x.numpy())
    binding.bind_output("y", DEVICE)
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    del binding, session
    gc.collect()
    assert_close({"y": torch.from_numpy(y.numpy())}, expected(decode_nodes(), inputs))


@pytest.mark.devices("cpu")
def test_bad_settings_are_refused() -> None:
    model = decode_model().SerializeToString()
    with pytest.raises(treadle.InvalidArgumentError, match="device is 'cuda:99'; there is cpu"):
        treadle.onnx.session(model, "cuda:99")
    with pytest.raises(treadle.InvalidArgumentError, match="cuda_graph and stream need a GPU"):
        treadle.onnx.session(model, "cpu", cuda_graph=True)
    for settings, message in [({"speed": "9"}, 'no option "speed"'), ({"stream": "x"}, "decimal")]:
        options = onnxruntime.SessionOptions()
        options.add_provider_for_devices([treadle.onnx.register()["cpu"]], settings)
        with pytest.raises((Fail, InvalidArgument, RuntimeError), match=message):
            onnxruntime.InferenceSession(model, options, enable_fallback=0)


@pytest.mark.devices("cpu")
def test_an_old_runtime_is_told_what_is_needed() -> None:
    messages, release = [], ctypes.create_string_buffer(b"1.20.1")
    address = ctypes.c_void_p

    @ctypes.CFUNCTYPE(address, ctypes.c_int, ctypes.c_char_p)
    def create_status(_: int, message: bytes) -> int:
        messages.append(message)
        return 1

    table = (address * 1)(ctypes.cast(create_status, address))
    functions = (
        ctypes.CFUNCTYPE(address, ctypes.c_uint32)(lambda n: ctypes.addressof(table) * (n <= 20)),
        ctypes.CFUNCTYPE(address)(lambda: ctypes.addressof(release)),
    )
    root = (address * 2)(*(ctypes.cast(x, address) for x in functions))
    count, factories = ctypes.c_size_t(9), (address * 4)()
    create = ctypes.CDLL(treadle._core.__file__).CreateEpFactories
    assert create(b"", root, None, factories, ctypes.c_size_t(4), ctypes.byref(count)) == 1
    assert count.value == 0
    assert messages == [b"this is ONNX Runtime 1.20.1, and Treadle needs 1.26 or later"]


# Registers a library twice, as a program in any language would, and exits with a session alive.
PLAIN_PROGRAM = """
import sys, numpy, onnxruntime as ort
library, model, device = sys.argv[1:]
for turn in range(2):
    ort.register_execution_provider_library("any name", library)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    offered = [x for x in ort.get_ep_devices() if x.ep_metadata.get("device") == device]
    options.add_provider_for_devices(offered, {})
    session = ort.InferenceSession(model, options, enable_fallback=0)
    x = numpy.ones((1, 2, 3, 8), "float16")
    print(session.run(None, {"past": x, "update": x[:, :, :1] * 2})[0].sum())
    if turn == 0:
        del session, options, offered
        ort.unregister_execution_provider_library("any name")
kept = ort.OrtValue.ortvalue_from_numpy(x, device.partition(":")[0])
"""


def test_the_plugin_loads_unloads_and_exits_without_the_package(tmp_path: Any) -> None:
    inputs = dict.fromkeys(["past", "update"], torch.ones(1).half())
    node = helper.make_node("TensorScatter", list(inputs), ["present"])
    path = tmp_path / "model.onnx"
    path.write_bytes(model_of([node], inputs, {"present": inputs["past"]}).SerializeToString())
    # On a GPU the plugin would need to be told of an NVRTC that is only in a wheel.
    library = str(device.BUILD / "adapters" / "onnx" / "libtreadle_onnxruntime.so")
    program = PLAIN_PROGRAM
    if device.NAME == "cuda":
        library, program = treadle._core.__file__, "import treadle" + program
    name = "cpu" if DEVICE == "cpu" else "cuda:0"
    assert process.output("-c", program, library, str(path), name) == "64.0\n64.0\n"
