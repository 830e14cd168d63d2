"""GrowableTensor."""

import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

from torch_ops import cuda

pytestmark = pytest.mark.gpu

MIB = 1 << 20


def of_mebibytes(most):
    return cuda.GrowableTensor((most, MIB // 4), dtype=torch.float32)


def test_rows_come_and_the_address_stays():
    cache = cuda.GrowableTensor((100_000, 3, 70), dtype=torch.bfloat16)
    assert (cache.tensor.shape, cache.mapped_bytes) == ((0, 3, 70), 0)
    pieces = [torch.randn(n, 70, 3).bfloat16().mT for n in (1, 0, 5000, 17, 40_000)]
    cache.append(pieces[0][0])
    first = cache.tensor
    for piece in pieces[1:]:
        cache.append(piece.cuda())
    cache.append(cache.tensor[:2])
    expected = torch.cat(pieces)
    assert torch.equal(cache.tensor.cpu(), torch.cat([expected, expected[:2]]))
    assert first.data_ptr() == cache.tensor.data_ptr() == cache.data_ptr()
    del cache
    assert torch.equal(first.cpu(), pieces[0])


def test_new_rows_are_zero_even_where_old_ones_were():
    buffer = cuda.GrowableTensor(10, dtype=torch.int64)
    buffer.append(torch.arange(1, 6))
    buffer.resize(2)
    with torch.inference_mode():
        buffer.resize(4)
    buffer.append(torch.tensor(7))
    assert buffer.tensor.add_(1).tolist() == [2, 3, 1, 1, 8]


def test_a_sliding_window_over_its_own_rows():
    cache, rows = of_mebibytes(100), torch.randn(90, MIB // 4, device="cuda")
    cache.append(rows)
    older = cache.tensor
    loss = (torch.ones(1, device="cuda", requires_grad=True) * older[0]).sum()
    cache.resize(0)
    cache.append(older[1:])
    assert torch.equal(cache.tensor, rows[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_one_dma_transfer_crosses_its_chunks():
    cache, host = of_mebibytes(100), torch.randn(9, MIB // 2).pin_memory()[:, : MIB // 4]
    for _ in range(9):
        cache.resize(len(cache) + 1)
    assert torch.equal(cuda.copy_(cache.tensor, host).cpu(), host)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_strided_rows_from_another_gpu():
    cache, rows = of_mebibytes(4), torch.randn(3, MIB // 2, device="cuda:1")[:, ::2]
    cache.append(rows)
    assert torch.equal(cache.tensor.cpu(), rows.cpu())


def test_bad_input_changes_nothing():
    cache = cuda.GrowableTensor((4, 2), dtype=torch.float32)
    cache.append(torch.ones(3, 2))
    for action, error, message in [
        (lambda: cache.append(torch.ones(2, 2)), ValueError, "0 to 4 rows, got 5"),
        (lambda: cache.resize(-1), ValueError, "0 to 4 rows, got -1"),
        (lambda: cache.append(torch.ones(1, 1)), ValueError, r"rows of shape \[2\]"),
        (lambda: cache.append(torch.ones(2).double()), ValueError, "in torch.float64"),
        (lambda: cache.append(torch.ones(2, requires_grad=True)), RuntimeError, "requires grad"),
        (lambda: cache.append([1, 2]), TypeError, "a tensor, got list"),
        (lambda: pickle.dumps(cache), TypeError, "only goes through multiprocessing"),
        (lambda: of_mebibytes(2**35), RuntimeError, "GrowableTensor: .* reserve"),
    ]:
        with pytest.raises(error, match=message):
            action()
        assert cache.tensor.tolist() == [[1, 1]] * 3


def test_a_graph_captured_before_growth():
    cache = of_mebibytes(1000)
    cache.resize(2)
    view = cache.tensor
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        view[1] += view[0]
    cache.resize(900)
    cache.tensor[0] = 3
    graph.replay()
    graph.replay()
    assert cache.tensor.amax(1).tolist() == [3, 6] + [0] * 898


def test_trim_spares_live_views_and_running_kernels():
    cache = of_mebibytes(1000)
    cache.resize(500)
    last = cache.tensor[-1].fill_(2)
    cache.resize(1)
    assert cache.trim() == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(100_000_000)
        total = last.sum()
    del last
    assert cache.trim() == 436 * MIB
    assert total.item() == MIB // 2
    cache.resize(0)
    assert (cache.trim(), cache.mapped_bytes) == (64 * MIB, 0)
    cache.resize(3)
    assert not cache.tensor.any()


def test_dropping_one_does_not_end_a_capture():
    doomed, x = [of_mebibytes(4), cuda.Surface((4, 4), dtype=torch.uint8)], torch.zeros(1).cuda()
    doomed[0].resize(4)
    gc.collect()  # Earlier tests' graphs must not be freed in the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="while a graph is being captured"):
            doomed[0].trim()
        doomed.clear()
        gc.collect()
        x += 1
    graph.replay()
    assert x.item() == 1


@pytest.mark.alone
def test_60_gib_and_then_too_much():
    free, total = torch.cuda.mem_get_info()
    if free < 62 << 30:
        pytest.skip("it needs 62 GiB")
    cache = of_mebibytes(2 * total // MIB)
    for rows in [*range(1, 300, 7), *range(300, 61440, 997), 61440]:
        cache.resize(rows)
        assert 0 <= cache.mapped_bytes - rows * MIB <= 64 * MIB
    cache.tensor[:, -1] = torch.arange(61440, device="cuda")
    mapped, left = cache.mapped_bytes, torch.cuda.mem_get_info()[0]
    with pytest.raises(torch.OutOfMemoryError, match="GrowableTensor, growing to"):
        cache.resize(cache.max_shape[0])
    assert (len(cache), cache.mapped_bytes) == (61440, mapped)
    assert torch.cuda.mem_get_info()[0] > left - 8 * MIB
    assert cache.tensor[:, -1].tolist() == [*range(61440)]
    # What PyTorch has cached is there to be had.
    torch.empty(torch.cuda.mem_get_info()[0] - 512 * MIB, dtype=torch.uint8, device="cuda")
    cache.resize(63000)
    del cache
    assert torch.cuda.mem_get_info()[0] >= left + mapped


def double_in_place(given, pipe):
    given.tensor.mul_(2)
    queued = pipe.recv()
    with pytest.raises(RuntimeError, match="only the process that made it"):
        queued.resize(1)
    pipe.send((len(queued), queued.tensor[-1, -1].item()))
    pipe.recv()
    pipe.send(queued.tensor[-1, -1].item())


def test_another_process_shares_the_memory():
    cache, context = of_mebibytes(1000), torch.multiprocessing.get_context("spawn")
    cache.append(torch.full((3, MIB // 4), 21.0))
    ours, theirs = context.Pipe()
    child = context.Process(target=double_in_place, args=(cache, theirs), daemon=True)
    child.start()
    theirs.close()
    cache.resize(300)
    cache.tensor[-1] = 5
    ours.send(cache)
    assert ours.recv() == (300, 5)
    assert cache.tensor[:4, 0].tolist() == [42, 42, 42, 0]
    cache.tensor[-1] = 6
    del cache
    ours.send("the maker has let go")
    assert ours.recv() == 6
    child.join()
    assert child.exitcode == 0


def test_it_is_received_only_once():
    message = ForkingPickler.dumps(of_mebibytes(1))
    assert len(pickle.loads(message)) == 0
    with pytest.raises(RuntimeError, match="only once"):
        pickle.loads(message)


def test_a_view_is_refused_by_multiprocessing_with_the_remedy():
    cache = cuda.GrowableTensor((8, 4), dtype=torch.float32)
    cache.append(torch.ones(3, 4))
    for view in (cache.tensor, cache.tensor[1:].T, torch.nn.Parameter(cache.tensor)):
        with pytest.raises(TypeError, match=r"Send the GrowableTensor itself, .* `.clone\(\)`"):
            ForkingPickler.dumps({"rows": view})
    assert pickle.loads(pickle.dumps(cache.tensor)).eq(1).all()
