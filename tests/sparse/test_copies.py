"""Copies and pickles of a module that holds a CsrMatrix: their gradients and their views."""

import copy
import io
import pickle

import pytest
import torch

from torch_ops.sparse import CsrMatrix, spmv

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

CROW, COL = [0, 2, 2, 3], [1, 3, 0]


class Layer(torch.nn.Module):
    def __init__(self, device, of_parameter=lambda v: v):
        super().__init__()
        self.v = torch.nn.Parameter(torch.tensor([1.0, 2, 3], device=device))
        indices = (torch.tensor(each, device=device) for each in (CROW, COL))
        self.a = CsrMatrix(*indices, of_parameter(self.v), (3, 4))
        self.transposed = self.a.T

    def forward(self):
        return self.a @ torch.tensor([5.0, 6, 7, 8], device=self.a.device)


def saved_and_loaded(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


COPIES = {
    "deepcopy": copy.deepcopy,
    "deepcopy under no_grad": torch.no_grad()(copy.deepcopy),
    "a copy of a copy": lambda value: copy.deepcopy(copy.deepcopy(value)),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": saved_and_loaded,
}


@pytest.fixture(params=COPIES)
def duplicate(request):
    return COPIES[request.param]


def test_the_copys_parameter_gets_the_gradient(device, duplicate):
    layer = Layer(device)
    twin = duplicate(layer)
    for steps in (1, 2):
        twin().sum().backward()
        assert twin.v.grad.tolist() == [6 * steps, 8 * steps, 5 * steps]
    twin.v.grad = None
    (twin.transposed @ twin.v.new_tensor([1, 2, 3])).sum().backward()
    assert twin.v.grad.tolist() == [1, 1, 3]
    assert layer.v.grad is None


def test_the_copy_keeps_the_snapshot_and_follows_the_values_last_given(device, duplicate):
    layer = Layer(device)
    layer.w = torch.nn.Parameter(torch.ones(3, device=device))
    layer.a.update_values_(layer.w)
    layer.w.detach().zero_()
    twin = duplicate(layer)
    assert twin().tolist() == [14, 0, 5]
    twin().sum().backward()
    assert (twin.w.tolist(), twin.w.grad.tolist(), twin.v.grad) == ([0] * 3, [6, 8, 5], None)
    layer.a.update_values_(layer.w.detach())
    assert not duplicate(layer)().requires_grad


def test_a_copy_made_while_frozen_can_be_trained_later(device, duplicate):
    twin = duplicate(Layer(device).requires_grad_(False))
    assert not twin.v.requires_grad
    twin.requires_grad_()().sum().backward()
    assert twin.v.grad.tolist() == [6, 8, 5]


def test_a_copy_in_inference_mode_computes(device, duplicate):
    layer = Layer(device)
    with torch.inference_mode():
        assert duplicate(layer)().tolist() == [22, 0, 15]


def test_computed_values_raise_in_backward_until_they_are_given_again(device, duplicate):
    twin = duplicate(Layer(device, lambda v: 2 * v))
    assert twin().tolist() == [44, 0, 30]
    with pytest.raises(RuntimeError, match=r"copied or unpickled.* Call update_values_"):
        twin().sum().backward()
    twin.a.update_values_(2 * twin.v)
    twin().sum().backward()
    assert twin.v.grad.tolist() == [12, 16, 10]


def test_a_sparse_parameters_lost_gradient_raises(device):
    a = CsrMatrix.from_torch(torch.nn.Parameter(torch.eye(2, device=device).to_sparse()))
    with pytest.raises(RuntimeError, match="copied or unpickled"):
        (copy.deepcopy(a) @ torch.ones(2, device=device)).sum().backward()


def test_views_that_are_copied_together_share_their_values(device, duplicate):
    layer = Layer(device)
    twin, x = duplicate(layer), torch.ones(3, device=device)
    twin.a.update_values_(x)
    assert (twin.transposed @ x).tolist() == [1, 1, 0, 1]
    assert (layer.transposed @ x).tolist() == [3, 1, 0, 2]


def test_a_shallow_copy_has_its_own_values_and_the_same_parameter(device):
    layer, x = Layer(device), torch.ones(3, device=device)
    twin = copy.copy(layer.transposed)
    layer.a.update_values_(x)
    result = twin @ x
    result.sum().backward()
    assert (result.tolist(), layer.v.grad.tolist()) == ([3, 1, 0, 2], [1, 1, 1])


def test_a_copy_of_a_prepared_matrix_compiles_whole():
    twin = copy.deepcopy(Layer("cpu").a.prepare(transpose=True))
    compiled = torch.compile(lambda x: spmv(twin.T, x), fullgraph=True, backend="eager")
    assert compiled(torch.ones(3)).tolist() == [3, 1, 0, 2]


def test_weights_only_loading_needs_just_the_class():
    layer = Layer("cpu")
    with torch.serialization.safe_globals([CsrMatrix]):
        v, transposed = saved_and_loaded([layer.v, layer.transposed], weights_only=True)
    (transposed @ torch.ones(3)).sum().backward()
    assert v.grad.tolist() == [1, 1, 1]


def test_a_pickle_of_the_first_release_loads():
    class AsReleased:
        def __reduce__(self):
            arrays = map(torch.tensor, (CROW, COL, [1.0, 2, 3]))
            return CsrMatrix, (*arrays, (3, 4)), {"_is_transposed": True, "_is_conjugated": False}

    loaded = pickle.loads(pickle.dumps(AsReleased()))
    for a in (loaded, copy.deepcopy(loaded), copy.deepcopy(loaded.T).T):
        assert (a @ torch.ones(3)).tolist() == [3, 1, 0, 2]
