"""The life of a cuDNN graph: plans, execution, serialisation, and the module around it."""

import gc
import json
import re
import threading
from pathlib import Path
from typing import Any

import pytest
import torch

from harness import device, process
from harness.cudnn import FLOAT, Session, execute, new_graph, random
from harness.memory import poisoned
from treadle import cudnn

pytestmark = pytest.mark.devices("cpu", "cuda")
on_cpu = pytest.mark.devices("cpu")

ROOT = Path(__file__).resolve().parents[2]
FIXTURE = ROOT / "tests" / "cudnn" / "attention-v1.bin"
Declined = cudnn.cudnnGraphNotSupportedError


def fixture_graph(rows: int = 24, **options: Any) -> Any:
    """tests/cudnn/frontend_test.cpp describes the same graph."""
    graph = new_graph(**options)
    q, k, v = (
        graph.tensor([1, 2, rows, 64], [2 * rows * 64, rows * 64, 64, 1], name=name, uid=uid)
        for uid, name in enumerate("qkv")
    )
    o, _ = graph.sdpa(
        q, k, v, generate_stats=False, attn_scale=0.1, use_causal_mask=True, name="attention"
    )
    two = graph.tensor_scalar(2.0, cudnn.scalar_type.COMPILE_TIME_CONST)
    graph.mul(o, two, name="double").set_output(True).set_uid(9)
    return graph


def fixture_pack() -> dict[int, torch.Tensor]:
    pack = {uid: random(1, 2, 24, 64, seed=uid) for uid in range(3)}
    return pack | {9: poisoned((1, 2, 24, 64), torch.float16)}


def assert_runs(graph: Any) -> None:
    pack = fixture_pack()
    execute(graph, pack)
    q, k, v = (pack[uid].double() for uid in range(3))
    wanted = 2 * torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=0.1
    )
    # Two roundings to float16, of the weights and of results below 8.
    torch.testing.assert_close(pack[9].double(), wanted, atol=2**-7, rtol=0)


def built(**options: Any) -> Any:
    graph = fixture_graph(**options)
    graph.build([cudnn.heur_mode.A])
    return graph


def restored(data: Any) -> Any:
    graph = new_graph()
    graph.deserialize(cudnn.create_handle(), data)
    return graph


def test_every_plan_runs_and_can_be_pinned() -> None:
    graph = fixture_graph()
    assert graph.get_execution_plan_count() == 0
    graph.build([cudnn.heur_mode.A])
    assert graph.get_plan_name_at_index(0) == f"{device.ENGINE}_cfg0"
    assert f"attention, engine {device.ENGINE}" in graph.explain()
    for index in range(graph.get_execution_plan_count()):
        engine, knobs = graph.get_engine_and_knobs_at_index(index)
        pinned = fixture_graph()
        pinned.build_operation_graph()
        pinned.create_execution_plan(engine, {cudnn.knob_type(int(k)): v for k, v in knobs.items()})
        pinned.build_plans()
        assert pinned.get_plan_name_at_index(0) == graph.get_plan_name_at_index(index)
        assert_runs(pinned)


def test_engine_ids_never_change() -> None:
    engine = {"cpu": 1, "sm90": 2, "sm80": 5}[device.ENGINE]
    graph = built()
    assert graph.get_engine_and_knobs_at_index(0) == (engine, {cudnn.knob_type.KERNEL_CFG: 0})
    assert graph.get_knobs_for_engine(engine)[0].type is cudnn.knob_type.KERNEL_CFG
    with pytest.raises(Declined, match="does not serve"):
        graph.create_execution_plan(2 if device.NAME == "cpu" else 1, {})
    with pytest.raises(Declined, match="KERNEL_CFG"):
        graph.create_execution_plan(engine, {cudnn.knob_type.TILE_M: 2})


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        ("deselect_engines", ["_cfg"]),
        ("select_numeric_notes", [cudnn.numerical_note.WINOGRAD]),
        ("select_behavior_notes", [cudnn.behavior_note.CUBLASLT_DEPENDENCY]),
        ("deselect_workspace_greater_than", 0),
    ],
)
def test_filters_rule_plans_out(method: str, argument: Any) -> None:
    graph = fixture_graph().deselect_engines(["eng0"])
    graph.build([cudnn.heur_mode.A])
    getattr(graph, method)(argument)
    with pytest.raises(Declined, match="no plan is left"):
        graph.build_plans()


def test_a_selected_plan_is_kept_and_the_steps_that_are_left_out_are_run() -> None:
    graph = fixture_graph()
    graph.create_execution_plans()
    last = graph.plans[-1]
    index = len(graph.plans)
    graph.create_execution_plan(last.engine_id, last.knobs).select_plan(index).build()
    assert graph.plans[index] == last
    assert graph.selected_engine is None
    assert_runs(graph)
    with pytest.raises(ValueError, match="plan 0 is not built"):
        graph.get_workspace_size_plan_at_index(0)
    with pytest.raises(IndexError, match="no plan 99"):
        graph.select_plan(99)
    with pytest.raises(Declined, match="cfg"):
        graph.select_plan(0).deselect_engines(["_cfg"]).build_plans()


@on_cpu
def test_build_sees_what_changed_after_a_plan_was_pinned() -> None:
    graph, values = new_graph(), random(8)
    x = graph.tensor_like(values).set_is_pass_by_value(False)
    r = graph.relu(x)
    y = graph.neg(r).set_output(True)
    graph.create_execution_plans()
    graph.create_execution_plan(*graph.get_engine_and_knobs_at_index(0))
    plans = graph.plans
    r.set_output(True).set_data_type(torch.float16)
    graph.build()
    assert graph.plans == plans
    pack = {x: values, r: poisoned([8], torch.float16), y: poisoned([8], torch.float16)}
    execute(graph, pack)
    assert torch.equal(pack[r], values.relu())


@on_cpu
def test_a_plan_is_built_to_be_executed_by_its_index() -> None:
    graph, pack, wanted = fixture_graph(), fixture_pack(), fixture_pack()
    graph.execute_plan_at_index(pack, poisoned([1 << 22], torch.uint8), 0)
    execute(built(), wanted)
    assert torch.equal(pack[9], wanted[9])


@on_cpu
def test_a_graph_takes_arrays_names_and_few_declarations() -> None:
    cpu = cudnn.create_device_properties(-1)
    graph = cudnn.pygraph(io_data_type=torch.float32, device_property=cpu)
    x, bias, other = (random(2, 8, dtype=torch.float32, seed=seed) for seed in range(3))
    declared = graph.tensor([2, 8], name="x", uid=None)
    total = graph.add(graph.add(declared, bias, name="first"), bias)
    y = graph.reduction(graph.relu(total), cudnn.reduction_mode.ADD, out_dims=[2, 1])
    y.is_virtual, y.name = False, "y"
    stand_in = graph.find_tensor("first::1")
    assert (graph.get_inputs(), graph.get_outputs()) == ([declared, stand_in], [y])
    assert graph.tensors["x"] is declared

    class Pointer:
        def data_ptr(self) -> int:
            return out.data_ptr()

    out = poisoned([2, 1], torch.float32)
    workspace = poisoned([1 << 20], torch.uint8)
    graph.execute({"x": x, "y": Pointer()}, workspace)
    torch.testing.assert_close(out, (x + 2 * bias).relu().sum(1, keepdim=True))
    graph.execute({y: out, stand_in.uid: other, declared: x}, workspace)
    torch.testing.assert_close(out, (x + 2 * other).relu().sum(1, keepdim=True))
    with pytest.raises(ValueError, match="no tensor named 'z'"):
        graph.execute({"z": x})
    with pytest.raises(ValueError, match="ambiguous"):
        graph.execute({"::OUT_0": x})
    graph.deserialize(graph.serialize())
    with pytest.raises(ValueError, match=f"uid {stand_in.uid}"):
        graph.execute({y: out, declared: x}, workspace)


@on_cpu
def test_plain_dims_can_be_read_before_validation() -> None:
    graph = new_graph()
    q, k, v = (graph.tensor([1, 2, rows, size]) for rows, size in ((8, 64), (16, 64), (16, 32)))
    o, stats = graph.sdpa(q, k, v, generate_stats=True)
    y, *_ = graph.rmsnorm(
        o, graph.tensor([1, 1, 1, 32]), None, graph.tensor_scalar(1e-5),
        cudnn.norm_forward_phase.INFERENCE,
    )  # fmt: skip
    assert isinstance(y.set_output(True), cudnn.Tensor)
    assert (o.dim, y.dim) == ([1, 2, 8, 32], [1, 2, 8, 32])
    q.set_dim([1, 2, 4, 64])
    early = [(x.dim, x.stride) for x in (o, stats.set_output(True))], y.dim
    graph.validate()
    assert early == ([(x.dim, x.stride) for x in (o, stats)], y.dim)


@on_cpu
def test_dims_can_be_read_at_the_end_of_a_long_chain() -> None:
    graph = new_graph()
    x = graph.tensor([1, 2, 8, 64])
    for _ in range(2000):
        x, _ = graph.sdpa(x, x, x, generate_stats=False)
    assert x.dim == [1, 2, 8, 64]


@on_cpu
def test_reading_a_uid_assigns_none() -> None:
    graph = new_graph()
    a, b = graph.tensor([8]), new_graph().tensor([8])
    y = graph.sub(a, b).set_output(True)
    assert (y.uid, b.uid, a.uid) == (0, 0, 0)
    graph.validate()
    assert (a.uid, b.uid, y.uid) == (1, 2, 3)


@on_cpu
def test_looking_a_name_up_assigns_no_uid() -> None:
    cpu = cudnn.create_device_properties(-1)
    with cudnn.Graph(io_data_type=FLOAT, device_property=cpu, outputs=["y"]) as graph:
        a, b = graph.tensor([8]), graph.tensor([8])
        y = graph.sub(b=b, a=a, compute_data_type=FLOAT).set_name("y")
    assert (a.uid, b.uid, y.uid) == (1, 2, 3)


@on_cpu
def test_an_array_of_one_element_is_a_number_as_scale_and_probability() -> None:
    def key(number: Any) -> Any:
        graph = new_graph()
        x, seed = graph.tensor([1, 1, 4, 8]), graph.tensor([1] * 4, data_type=torch.int64)
        options = {"attn_scale": number, "dropout": (number, seed, seed)}
        graph.sdpa(x, x, x, generate_stats=False, **options)[0].set_output(True)
        graph.validate()
        return graph.key()

    assert key(torch.tensor([0.5])) == key(torch.full((1, 1, 1, 1), 0.5)) == key(0.5)


@on_cpu
def test_a_string_is_a_name_only_by_position() -> None:
    graph = new_graph()
    x = graph.tensor([1, 1, 4, 8])
    assert graph.add(x, x, "sum", FLOAT).name == graph.add(x, x, "sum").name == "sum::OUT_0"
    for operation in (graph.add, graph.matmul, graph.conv_fprop, graph.rope):
        with pytest.raises(ValueError, match="a data type is 'float64'"):
            operation(x, x, compute_data_type="float64")


@on_cpu
def test_a_foreign_handle_must_come_with_its_stream() -> None:
    assert cudnn.get_stream(cudnn.Handle(1234, 0, 56)) == 56
    with pytest.raises(ValueError, match="give it as stream too"):
        cudnn.Handle(1234)


def test_a_pack_may_hold_addresses_and_entries_that_the_graph_lacks() -> None:
    graph, pack = built(), fixture_pack()
    execute(graph, pack)
    first = pack[9].clone()
    pack[9].zero_()
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    addresses = {uid: x.data_ptr() for uid, x in pack.items()}
    graph.execute(addresses | {None: pack[0], 77: pack[0], 78: None}, workspace.data_ptr())
    assert torch.equal(pack[9], first)


@on_cpu
def test_keywords_have_their_old_and_their_new_names() -> None:
    graph, values = new_graph(), random(8)
    x, y = graph.tensor_like(input=values), graph.tensor_like(template=values, name="y")
    total = graph.add(x, y).set_output(True)
    graph.build(modes=[cudnn.heur_mode.A])
    graph.build(heuristics=[cudnn.heur_mode.A])
    assert (total.dim, total.data_type, y.name) == ([8], cudnn.data_type.HALF, "y")
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    for keyword in ("tensor_to_device_buffer", "tensor_dict"):
        out = poisoned([8], torch.float16)
        graph.execute(workspace=workspace, **{keyword: {x: values, y: values, total: out}})
        assert torch.equal(out, 2 * values)


def test_a_wrong_execution_is_refused() -> None:
    graph, pack = built(), fixture_pack()
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    with pytest.raises(ValueError, match="this plan needs"):
        graph.execute(pack, workspace[:-1])
    with pytest.raises(ValueError, match=r"k, uid 1.* is not bound"):
        graph.execute(pack | {1: None}, workspace)
    with pytest.raises(ValueError, match="no plan 99"):
        graph.execute_plan_at_index(pack, workspace, 99)
    with pytest.raises(ValueError, match="no plan is built"):
        fixture_graph().get_workspace_size()
    # The size of a workspace that comes as an address is only what the caller was told.
    larger = {
        "override_uids": list(pack),
        "override_shapes": [[1, 2, 4096, 64]] * 4,
        "override_strides": [[2**19, 2**18, 64, 1]] * 4,
    }
    with pytest.raises(ValueError, match="call get_workspace_size with the same overrides"):
        graph.execute(pack, workspace.data_ptr(), **larger)
    assert pack[9].isnan().all()


@pytest.mark.devices("cuda")
def test_host_memory_is_refused_on_a_gpu() -> None:
    pack = fixture_pack()
    with pytest.raises(ValueError, match="uid 2 is in host memory"):
        execute(built(), pack | {2: pack[2].cpu()})


@pytest.mark.devices("cuda")
def test_execution_follows_the_handles_stream_into_a_capture() -> None:
    graph, pack, handle = built(), fixture_pack(), cudnn.create_handle()
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        graph.execute(pack, workspace, handle)
    assert pack[9].isnan().all()
    captured.replay()
    replayed = pack[9].clone()
    execute(graph, pack)
    assert torch.equal(replayed, pack[9])


@pytest.mark.devices("cuda")
def test_an_instantiated_cuda_graph_takes_updated_buffers() -> None:
    driver = pytest.importorskip("cuda.bindings.driver")

    def call(name: str, *arguments: Any) -> Any:
        status, *results = getattr(driver, name)(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, name
        return results[0] if results else None

    graph, handle, first, second = built(), cudnn.create_handle(), fixture_pack(), fixture_pack()
    workspace = poisoned([graph.get_workspace_size()], torch.uint8)
    inner, outer = call("cuGraphCreate", 0), call("cuGraphCreate", 0)
    graph.populate_cuda_graph(handle, first, workspace, int(inner))
    node = call("cuGraphAddChildGraphNode", outer, None, 0, inner)
    runnable = call("cuGraphInstantiate", outer, 0)
    embedded = call("cuGraphChildGraphNodeGetGraph", node)
    graph.update_cuda_graph(handle, second, workspace, int(embedded))
    call("cuGraphExecChildGraphNodeSetParams", runnable, node, embedded)
    call("cuGraphLaunch", runnable, 0)
    assert first[9].isnan().all()
    execute(graph, first)
    assert torch.equal(second[9], first[9])


@on_cpu
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: x.set_uid(4) and y.set_uid(4), "has the uid of"),
        (lambda x, y: x.set_dim([]), "needs dims and strides"),
        (lambda x, y: x.set_stride([1]), "one stride for each dim"),
        (lambda x, y: x.set_dim([2**40, 2**40]), r"2\^48"),
        (lambda x, y: x.set_is_virtual(True), "no earlier operation gives it"),
        (lambda x, y: x.set_dim([1] * 17), "17 numbers in a list"),
        (lambda x, y: x.set_name("x" * 5000), "5000 bytes in a name"),
        (lambda x, y: y.set_dim([4, 2]), r"comes out as \(2, 4\)"),
        (lambda x, y: y.set_output(False), "has no output"),
    ],
)
def test_a_wrong_graph_is_refused(change: Any, message: str) -> None:
    graph = new_graph()
    x = graph.tensor([2, 4], [4, 1])
    change(x, graph.exp(x).set_output(True))
    with pytest.raises(ValueError, match=message):
        graph.validate()


@on_cpu
def test_an_empty_graph_is_valid_but_has_no_plan() -> None:
    graph = new_graph()
    graph.validate()
    with pytest.raises(ValueError, match="no operation"):
        graph.build([cudnn.heur_mode.A])


@on_cpu
def test_a_graph_may_have_4096_operations_and_no_more() -> None:
    session, values = Session(FLOAT), random(8, dtype=torch.float32)
    x = session.input(values)
    for _ in range(4096):
        x = session.graph.neg(x)
    assert torch.equal(session.run(x)[0], values)
    session.graph.neg(x)
    with pytest.raises(ValueError, match="4097 operations; the most is 4096"):
        session.graph.validate()


def test_a_restored_graph_outlives_the_one_that_was_saved() -> None:
    graph = built()
    data, size, key = graph.serialize(), graph.get_workspace_size(), graph.key()
    del graph
    gc.collect()
    copy = restored(list(data))
    assert (copy.serialize(), copy.get_workspace_size(), copy.key()) == (data, size, key)
    assert copy.query_tensor_attributes_of_uid(9).get_dim() == [1, 2, 24, 64]
    assert_runs(copy)
    assert_runs(copy)


def test_the_bytes_of_version_1_load_on_any_device() -> None:
    assert_runs(restored(FIXTURE.read_bytes()))


@on_cpu
def test_version_1_is_still_what_is_written() -> None:
    assert built().serialize() == FIXTURE.read_bytes()


@on_cpu
def test_damaged_bytes_are_refused_and_leave_the_graph_as_it_was() -> None:
    graph, data = built(), FIXTURE.read_bytes()
    for size in range(len(data)):
        with pytest.raises(ValueError, match="cut off"):
            graph.deserialize(data[:size])
    for place in range(16, len(data), 7):
        with pytest.raises(ValueError, match=r"damaged|cut off"):
            graph.deserialize(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
    with pytest.raises(ValueError, match="not a graph that Treadle serialised"):
        graph.deserialize(b'{"cudnn_backend_data": []}')
    with pytest.raises(Declined, match="format version 2"):
        graph.deserialize(data[:8] + b"\2" + data[9:])
    assert_runs(graph)


@on_cpu
def test_the_key_and_the_json_follow_the_graph() -> None:
    assert built().key() == built().key() != built(rows=25).key()
    graph = fixture_graph()
    graph.neg(graph.tensor([1], [1], name='a "b"\n'))
    assert 'a "b"\n' in [tensor["name"] for tensor in json.loads(repr(graph))["tensors"]]


@on_cpu
def test_a_kernel_cache_keeps_one_graph_for_all_lengths_and_threads() -> None:
    cache = cudnn.create_kernel_cache()
    threads = [
        threading.Thread(target=built, kwargs={"rows": n, "kernel_cache": cache})
        for n in range(20, 28)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (cache.size(), cache.revision()) == (1, 1)

    version_1 = f'{{"treadle_kernel_cache": 1, "graphs": "{FIXTURE.read_bytes().hex()} "}}'
    copy = cudnn.create_kernel_cache()
    copy.deserialize(version_1)
    built(kernel_cache=copy)
    assert (copy.size(), copy.revision(), copy.serialize()) == (1, 1, version_1)
    with pytest.raises(ValueError, match="not a kernel cache"):
        copy.deserialize(version_1[:-9])
    properties = '{"treadle_device_properties": 1, "id": -1}'
    assert cudnn.create_device_properties(properties).serialize() == properties


@on_cpu
def test_the_enumerations_have_the_numbers_of_cpp() -> None:
    header = (ROOT / "adapters/cudnn/include/cudnn_frontend/enums.h").read_text()
    enumerations = re.findall(r"enum class (\w+)_t \{(.*?)\}", header, re.DOTALL)
    members = {name.lower(): re.findall(r"\w+", body) for name, body in enumerations}
    for name in (
        "data_type",
        "tensor_reordering",
        "numerical_note",
        "behavior_note",
        "knob_type",
        "reduction_mode",
    ):
        assert list(getattr(cudnn, name).__members__) == members[name.replace("_", "")]
    assert list(cudnn.norm_forward_phase.__members__) == members["normfwdphase"]


@on_cpu
def test_jit_builds_and_graph_cache_remembers() -> None:
    @cudnn.jit(heur_modes=[cudnn.heur_mode.A])
    @cudnn.graph_cache(key_fn=lambda size: size, maxsize=1)
    def negation(size: int) -> Any:
        with cudnn.graph(cudnn.create_handle()) as (graph, _):
            x = graph.tensor([size], [1])
            return graph, [x, graph.neg(x).set_output(True)]

    graph, uids = negation(8)
    assert uids == [1, 2]
    assert graph.get_execution_plan_count() > 0
    assert negation(8)[0] is graph
    negation(16)
    assert negation(8)[0] is not graph


@on_cpu
def test_only_the_launcher_gives_it_the_name_cudnn(tmp_path: Path) -> None:
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, cudnn, cudnn.datatypes\n"
        "print(cudnn.__version__, cudnn.backend_version(), cudnn.datatypes.__name__, sys.argv[1])\n"
        "print('torch' in sys.modules, 'libcuda' in open('/proc/self/maps').read())"
    )
    printed = process.output("-S", "-m", "treadle.cudnn", str(script), "-x")
    assert printed == "1.29.0 92600 treadle.cudnn.datatypes -x\nFalse False\n"
    program = "import sys, treadle.cudnn as c; assert 'cudnn' not in sys.modules\n"
    result = process.python("-S", "-c", program + "sys.modules['cudnn'] = sys; c.install()")
    assert "another module named cudnn is imported already" in result.stderr
