"""What a graph network needs: edge lists, heads, another device, and a compiled `@`."""

import copy
import pickle
import re

import pytest
import torch

from examples import gcn
from tests.support.oracle import HAS_TORCHSCRIPT, assert_equal, our_calls, run_python, ternary
from torch_ops.sparse import CsrMatrix, spmm

SHAPE = TARGETS, SOURCES = 30, 50


def random_graph(device, edges=400):
    """With repeated edges, in no order."""
    edge_index = torch.stack([torch.randint(SOURCES, (edges,)), torch.randint(TARGETS, (edges,))])
    return edge_index.to(device), integers(edges, device=device).requires_grad_()


def integers(*shape, device):
    return ternary(*shape, dtype=torch.float32, device=device)


def passed_messages(edge_index, values, x):
    messages = (x[edge_index[0]].movedim(0, -1) * values).movedim(-1, 0)
    return x.new_zeros(TARGETS, *x.shape[1:]).index_add(0, edge_index[1], messages)


def assert_passes_messages(a, edge_index, values):
    x = integers(SOURCES, 2, 3, device=a.device).to(a.dtype).requires_grad_()
    grad = integers(TARGETS, 2, 3, device=a.device).to(a.dtype)
    results = a @ x, passed_messages(edge_index.to(a.device), values.to(x), x)
    assert_equal(*results)
    assert_equal(*(torch.autograd.grad(each, (x, values), grad) for each in results))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("edges", [0, 1, 400])
def test_messages_flow_from_row_0_to_row_1_in_every_backward_pass(edges, index_dtype, device):
    edge_index, values = random_graph(device, edges)
    a = CsrMatrix.from_edge_index(edge_index.to(index_dtype), values, shape=SHAPE)
    for _ in range(2):
        assert_passes_messages(a, edge_index, values)


def test_updates_copies_and_conversions_keep_the_edges_order(device):
    edge_index, values = random_graph(device)
    with torch.inference_mode():
        a = CsrMatrix.from_edge_index(edge_index, shape=SHAPE)
    degrees = edge_index[1].bincount(minlength=TARGETS).float()
    assert_equal(a @ torch.ones(SOURCES, device=device), degrees)
    a.prepare(transpose=True).update_values_(values)
    for matrix in (a, a.to(torch.float64), a.to("cpu"), a.T.to("cpu", torch.float64).T):
        twins = copy.deepcopy((matrix, values)), pickle.loads(pickle.dumps((matrix, values)))
        for twin, leaf in [(matrix, values), (copy.copy(matrix), values), *twins]:
            assert_passes_messages(twin, edge_index, leaf)
        other = integers(400, device=matrix.device).to(matrix.dtype).requires_grad_()
        assert_passes_messages(copy.copy(matrix).update_values_(other), edge_index, other)


def test_to_returns_a_copy_only_for_a_change(device):
    edge_index, values = random_graph("cpu")
    a = CsrMatrix.from_edge_index(edge_index, values * 1j, shape=SHAPE).H
    assert a.to("cpu") is a
    assert a.to("cpu", copy=True) is not a
    moved, x = a.to(device, torch.complex128), integers(TARGETS, device="cpu").cfloat()
    assert (moved.device.type, moved.dtype) == (device, torch.complex128)
    assert_equal((moved @ x.to(device, moved.dtype)).cpu().cfloat(), a @ x)
    with pytest.raises(RuntimeError, match="would drop the imaginary parts"):
        a.to(torch.float32)


@pytest.mark.parametrize(
    ("edges", "values", "message"),
    [
        ([[0, 1], [1, 2], [2, 0]], None, "expected edge_index of shape [2, edges], got [3, 2]"),
        ([[0.0], [1.0]], None, "expected edge_index in int32 or int64"),
        ([[0, 1], [1, 2]], torch.ones(3), "expected a value for each edge, [2] on cpu, got [3]"),
        ([[0, -1], [1, 2]], None, "edge 1 has the source -1"),
        ([[0, 1], [49, 2]], None, "edge 0 has the target 49, but the shape, which is (targets, "),
    ],
)
def test_bad_edges(edges, values, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        CsrMatrix.from_edge_index(torch.tensor(edges), values, shape=SHAPE)


def test_heads_with_y_and_out(device):
    edge_index, values = (each.detach() for each in random_graph(device))
    a = CsrMatrix.from_edge_index(edge_index, values, shape=SHAPE)
    x, y = integers(4, SOURCES, 3, device=device).transpose(0, 1), integers(4, 1, device=device)
    expected = 2 * passed_messages(edge_index, values, x) - y
    assert_equal(spmm(a, x, y, alpha=2, beta=-1), expected)
    rows = integers(TARGETS, 8, 3, device=device)
    for out in (torch.empty_like(expected), rows[:, :4], rows[:, ::2]):
        assert spmm(a, x, out.copy_(y), alpha=2, beta=-1, out=out) is out
        assert_equal(out, expected)
    with pytest.raises(RuntimeError, match=r"expected out of shape \[30, 4, 3\], got \[30, 3, 4\]"):
        spmm(a, x, out=expected.mT)
    with pytest.raises(RuntimeError, match=r"expected y to broadcast to \[30, 4, 3\], got \[12\]"):
        spmm(a, x, x.new_ones(12))
    with pytest.raises(RuntimeError, match=r"x of shape \[50, \.\.\.\] .* got \[4, 50, 3\]"):
        spmm(a, x.transpose(0, 1))
    with pytest.raises(TypeError, match="expected a CsrMatrix or a sparse tensor as a"):
        spmm(x.sum(), x)


def test_the_operator_compiles_into_one_graph_for_every_width(device):
    a = CsrMatrix.from_edge_index(*random_graph(device), shape=SHAPE).prepare(transpose=True)

    def network(x):
        rows = x[:, 1].t()
        rows @= a.T
        return a.T @ (a @ x).relu(), x[:, 0].t() @ a.T, rows

    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for width in (4, 9):
            x = integers(SOURCES, 2, width, device=device)
            assert_equal(compiled(x), network(x))
    assert our_calls(lambda: compiled(x)) == {"spmm": 4}


def as_coo(edge_index, values):
    return torch.sparse_coo_tensor(edge_index.flip(0), values, SHAPE, check_invariants=True)


def as_csr(edge_index, values):
    targets, order = edge_index[1].sort()
    starts = torch.searchsorted(targets, torch.arange(TARGETS + 1, device=targets.device))
    return starts, edge_index[0, order], values[order], SHAPE


BUILDERS = {
    "from_edge_index": lambda *graph: CsrMatrix.from_edge_index(*graph, shape=SHAPE),
    "constructor": lambda *graph: CsrMatrix(*as_csr(*graph)),
    "from_torch": lambda *graph: CsrMatrix.from_torch(as_coo(*graph)),
    "to": lambda edges, values: BUILDERS["constructor"](edges, values.double()).to(torch.float32),
    "copy": lambda *graph: copy.copy(BUILDERS["from_edge_index"](*graph)),
}


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_compiled_function_builds_a_matrix_for_each_batch(builder, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, *graph: BUILDERS[builder](*graph) @ x, backend="aot_eager")
    for edges in (400, 37):
        edge_index, values = random_graph(device, edges)
        x = integers(SOURCES, 2, 3, device=device).requires_grad_()
        results = compiled(x, edge_index, values), passed_messages(edge_index, values, x)
        assert_equal(*results)
        assert_equal(*(torch.autograd.grad(each.square().sum(), (x, values)) for each in results))


def test_a_conversion_that_changes_nothing_stays_in_the_graph(device):
    edge_index, values = random_graph(device)
    a, x = CsrMatrix.from_edge_index(edge_index, values, shape=SHAPE), integers(50, device=device)
    compiled = torch.compile(lambda x: a.to(x.device) @ x, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(x), passed_messages(edge_index, values, x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_training_builds_the_transpose_or_asks_for_it(fullgraph, device):
    edge_index, values = random_graph(device)
    a = CsrMatrix.from_edge_index(edge_index, values, shape=SHAPE)
    x = integers(SOURCES, 3, device=device).requires_grad_()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: a @ x, fullgraph=fullgraph, backend="aot_eager")
    if fullgraph:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"Call prepare\(transpose=True\)"):
            compiled(x)
        a.prepare(transpose=True)
    results = compiled(x), passed_messages(edge_index, values, x)
    assert_equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))


def test_the_operator_compiles_if_dynamo_came_first():
    script = """
import torch
torch.compile(lambda x: x @ x, backend="eager")(torch.ones(2))
from torch_ops.sparse import CsrMatrix
a = CsrMatrix.from_edge_index(torch.tensor([[0], [1]]), shape=(2, 2))
print(torch.compile(lambda x: a @ x, backend="eager", fullgraph=True)(torch.ones(2)).tolist())
"""
    assert run_python("-c", script).stdout.strip() == "[0.0, 1.0]"


@pytest.fixture
def citations(tmp_path):
    """Papers that cite their own class, and whose words say little about it. As Windows saves."""
    words = torch.rand(300, 30) < 0.1 + 0.15 * (
        torch.arange(300)[:, None] % 3 == torch.arange(30) % 3
    )
    papers = [
        f"p{i} {' '.join(map(str, row))} c{i % 3}" for i, row in enumerate(words.int().tolist())
    ]
    cited = (torch.arange(1500) + 3 * torch.randint(100, (1500,))) % 300
    cites = ["p0 unlisted", *(f"p{i % 300}\tp{j}" for i, j in enumerate(cited.tolist()))]
    for suffix, lines in [("content", papers), ("cites", cites)]:
        (tmp_path / f"graph.{suffix}").write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    return tmp_path / "graph.content"


def test_the_example_learns_from_the_edges(citations):
    output = run_python("-m", "examples.gcn", str(citations)).stdout
    assert float(re.search(r"accuracy (.*)%", output)[1]) > 97


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_example_reads_comments_and_powershells_encoding(encoding, citations):
    expected = gcn.read_graph(citations)
    for path in (citations, citations.with_suffix(".cites")):
        path.write_text(f"# Saved by hand\n{path.read_text('utf-8-sig')}", encoding)
    assert_equal(gcn.read_graph(citations), expected)


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".cites", lambda data: data.replace(b"p", b""), "no line of .*cites names two papers"),
        (".content", lambda data: data + data[3:], "lists the paper p0 twice"),
        (".content", lambda data: data.replace(b" 0 ", b" nan ", 1), "expected finite features"),
        (".content", lambda data: b"\n".join(data.splitlines()[:60]), "none is left to test on"),
        (".content", lambda data: b"PK\x03\x04\xdf" + data, "content to be text"),
    ],
)
def test_the_example_refuses_a_graph_that_it_would_misread(suffix, change, message, citations):
    path = citations.with_suffix(suffix)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        gcn.read_graph(citations)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="PyG cannot be imported without TorchScript")
def test_the_examples_network_is_pygs(citations):
    geometric = pytest.importorskip("torch_geometric")
    graph, model = gcn.read_graph(citations), gcn.Gcn(30, 3).eval()
    expected = graph.features
    for layer, (weight, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
        theirs = geometric.nn.GCNConv(*weight.shape)
        theirs.load_state_dict({"lin.weight": weight.t(), "bias": bias.detach().normal_()})
        expected = theirs(expected.relu() if layer else expected, graph.edge_index)
    adjacency = gcn.normalized_adjacency(graph.edge_index, 300)
    torch.testing.assert_close(model(graph.features, adjacency), expected)

    edge_index, values = random_graph("cpu")
    a = CsrMatrix.from_edge_index(geometric.EdgeIndex(edge_index), values, shape=SHAPE)
    assert_passes_messages(a, edge_index, values)
