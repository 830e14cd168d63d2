"""Operands in random layouts, with guard zones around and between their elements.

All of a case's operands lie in one buffer, so it crosses to the device and back once. The guards
are NaN in every float type: a stray read spoils the result, and a stray write is seen afterwards.
On the GPU, a result that the op allocates itself gets guards too.
"""

import contextlib
import functools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from hypothesis import strategies as st

GUARD_BYTES = 1024
UNTOUCHED = 0xFF


@dataclass(frozen=True)
class Layout:
    offset: int = 0  # Elements beyond a 256-byte boundary.
    order: str = "rows"  # Or "transposed", or "reversed".
    step: int = 1  # Between neighbours in the innermost dimension.
    padding: int = 0  # After each of its runs.
    aligned_rows: bool = False
    expanded: int | None = None  # A dimension of stride 0, for an input.

    def strides(self, shape):
        dims = [*range(len(shape))]
        dims = {"rows": dims, "transposed": dims[:-2] + dims[-2:][::-1], "reversed": dims[::-1]}
        strides, stride = [0] * len(shape), self.step
        for rank, dim in enumerate(reversed(dims[self.order])):
            strides[dim] = stride
            stride *= max(shape[dim], 1)
            if rank == 0:
                stride += self.padding + (-(stride + self.padding) % 8 if self.aligned_rows else 0)
        return strides


# Half of them are those that the fast kernels take.
LAYOUTS = st.one_of(
    st.builds(Layout, aligned_rows=st.booleans(), padding=st.sampled_from([0, 8])),
    st.builds(
        Layout,
        offset=st.sampled_from([0, 1, 2, 4, 8, 67]),
        order=st.sampled_from(["rows", "rows", "transposed", "reversed"]),
        step=st.sampled_from([1, 1, 1, 2, 3]),
        padding=st.sampled_from([0, 1, 2, 8]),
        aligned_rows=st.booleans(),
        expanded=st.sampled_from([None, None, None, None, 0, -1]),
    ),
)


class Nest:
    """A hole between two guards. PyTorch's allocator gives a request the smallest block that fits,
    so once the hole is freed, a result of its size lands there."""

    def __init__(self, size):
        size = -(-size // 512) * 512  # As the allocator rounds.
        self.left, self.hole, self.right = (
            torch.full((size,), UNTOUCHED, dtype=torch.uint8, device="cuda") for _ in range(3)
        )
        self.address = self.hole.data_ptr()
        neighbours = self.left.data_ptr(), self.right.data_ptr()
        self.is_snug = neighbours == (self.address - size, self.address + size)

    def free_the_hole(self):
        borrowed = SimpleNamespace(__cuda_array_interface__=self.hole.__cuda_array_interface__)
        self.hole = torch.as_tensor(borrowed, device="cuda")

    def count_within(self, addresses):
        return sum(0 <= each - self.address < len(self.hole) for each in addresses)


@contextlib.contextmanager
def recording(addresses):
    """Adds the address of each allocation to the list, if there is one."""
    if addresses is None:
        yield
        return
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        yield
        trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        addresses += [each["addr"] for each in trace if each["action"] == "alloc"]
    finally:
        torch.cuda.memory._record_memory_history(None)


@functools.cache
def nesting_stream():
    """The allocator keeps each stream's blocks apart, so this one's are not fragmented."""
    return torch.cuda.Stream(priority=-2)


class Operands:
    """Declare them, `place` them, `run` the op on `self[name]`, and then `check`."""

    def __init__(self, data, device):
        self.data, self.device = data, device
        # Small integers make every sum exact, so that results can be compared with no tolerance.
        self.is_exact = data.draw(st.sampled_from([True, True, False]), label="exact")
        self.random = torch.Generator().manual_seed(data.draw(st.integers(0, 2**32), label="seed"))
        self.views, self.end = {}, GUARD_BYTES
        self.terms = 1  # Of the longest sum.
        self.has_equal_terms = False
        self.notes = set()  # For the test to count.

    def values(self, shape, dtype):
        if not self.is_exact:
            wide = torch.complex64 if dtype.is_complex else torch.float32
            return torch.randn(shape, generator=self.random, dtype=wide).to(dtype)
        parts = torch.randint(-1, 2, (2 if dtype.is_complex else 1, *shape), generator=self.random)
        return (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).to(dtype)

    def declare(self, name, shape, dtype, *, is_read=True, is_written=False, factor=1):
        layout = self.data.draw(LAYOUTS, label=f"layout of {name} {[*shape]}")
        stored = [*shape]
        if layout.expanded is not None and stored and not is_written:
            stored[layout.expanded] = min(stored[layout.expanded], 1)
            self.has_equal_terms = True
        strides, first = layout.strides(stored), self.end // dtype.itemsize + layout.offset
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(stored, strides, strict=True))
        self.end = ((first + span) * dtype.itemsize + GUARD_BYTES) // 256 * 256

        def view(buffer):
            return buffer.view(dtype).as_strided(stored, strides, first)

        self.views[name] = view, shape, factor * self.values(stored, dtype) if is_read else None

    def place(self):
        self.before = torch.full((self.end,), UNTOUCHED, dtype=torch.uint8, device="cpu")
        for view, _, values in self.views.values():
            if values is not None:
                view(self.before).copy_(values)
        self.buffer = self.before.to(self.device, copy=True)

    def __getitem__(self, name):
        """None if it was not declared."""
        return self._view(name, self.buffer) if name in self.views else None

    def exact(self, name):
        if name not in self.views:
            return 0
        tensor = self._view(name, self.before)
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)

    def _view(self, name, buffer):
        view, shape, _ = self.views[name]
        return view(buffer).expand(shape)

    def run(self, op, *result_bytes, allocated_at=None):
        """`result_bytes` are the sizes of the new tensors that `op` returns."""
        sizes = [size for size in result_bytes if size]
        if self.device == "cpu" or not sizes:
            return op()
        nesting_stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(nesting_stream()):
            nests = [Nest(size) for size in sizes]
            for nest in nests:
                nest.free_the_hole()
            with recording(allocated_at):
                returned = op()
            results = [returned] if isinstance(returned, torch.Tensor) else returned
            taken = {each.data_ptr(): each.nbytes for each in results}
            # If a smaller result took a hole, the allocator may have lent the rest to a temporary.
            filled = [nest for nest in nests if taken.get(nest.address, 0) > len(nest.hole) - 512]
            # A temporary may also have had the hole before the result, and written its last bytes.
            filled = [nest for nest in filled if nest.count_within(allocated_at or ()) <= 1]
            guards = [guard for nest in nests for guard in (nest.left, nest.right)]
            guards += [nest.hole[taken[nest.address] :] for nest in filled]
            is_untouched = torch.cat(guards).min().item() == UNTOUCHED
        if not is_untouched and allocated_at is None:
            self.notes.add("run again")  # Recording every case would be slow.
            return self.run(op, *result_bytes, allocated_at=[])
        is_excused = allocated_at is None or len(filled) < len(nests)
        assert is_untouched and is_excused, "a result's guard was written"  # noqa: PT018
        if not all(nest.is_snug and nest in filled for nest in nests):
            self.notes.add("result outside its guards")
        return returned

    def check(self, *written):
        """Nothing else has changed. Returns the last written operand, on the CPU."""
        after = self.buffer.to("cpu", copy=True)
        result = None
        for name in filter(None, written):
            result = self._view(name, after).clone()
            self.views[name][0](after).copy_(self.views[name][0](self.before))
        changed = (after != self.before).nonzero().flatten()
        assert len(changed) == 0, f"{len(changed)} stray bytes were written, from {changed[0]}"
        return result

    def assert_right(self, result, exact, magnitude, dtype, *, is_smooth=False):
        """`magnitude` is the sum of the terms' absolute values, which bounds the sum's error."""
        assert (result.shape, result.dtype) == (exact.shape, dtype)
        result = result.cpu()
        if self.is_exact and not is_smooth:
            wrong = result != exact.to(dtype)
        else:
            rounding = torch.finfo(dtype)
            # Equal terms, as of an expanded operand, all round the same way.
            roundings = 16 + (self.terms / 4 if self.has_equal_terms else self.terms**0.5)
            sum_error = roundings * (2**-52 if rounding.bits == 64 else 2**-24)
            allowed = 0.51 * rounding.eps * (exact.abs() + rounding.tiny) + sum_error * magnitude
            allowed += 1e-4 * (is_smooth and rounding.bits == 16)  # cuBLASLt approximates tanh.
            wrong = ~((result.to(exact.dtype) - exact).abs() <= allowed)
            wrong &= result != exact.to(dtype)  # Both may have overflowed.
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: "
            f"{result[wrong][0]} for {exact[wrong][0]}"
        )
