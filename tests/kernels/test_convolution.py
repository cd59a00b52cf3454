import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fedaim.ssm_kernels.convolution import convolve, fused
from tests.kernels.test_scan import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def inputs(batch, length, channels, size, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, length, channels), (channels, size), (channels,)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def by_pytorch(x, taps, bias, grid, axis, reverse):
    order = torch.arange(x.shape[1]).view(grid).movedim(axis, -1).flatten()
    order = order.flip(0) if reverse else order
    convolved = F.conv1d(x[:, order].mT, taps[:, None], bias, padding=taps.shape[1] - 1, groups=len(taps))
    return F.silu(convolved[..., : len(order)]).mT[:, order.argsort()]


def results(function, tensors, *direction):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves, *direction)
    weights = (torch.arange(y.numel()) * 7 % 11 - 5).view(y.shape).to(y) / 4
    return dict(zip(("y", "dx", "dtaps", "dbias"), (y, *torch.autograd.grad(y, leaves, weights)), strict=True))


def check(tensors, *direction, tolerance=1e-5):
    expected = results(by_pytorch, [tensor.double() for tensor in tensors], *direction)
    assert_close(results(convolve, tensors, *direction), expected, tolerance)


@pytest.mark.parametrize(("grid", "axis", "reverse"), [([1], 0, False), ([5, 7], 0, True), ([2, 3, 3], -1, False)])
def test_it_equals_pytorchs_convolution_of_a_rearranged_copy(device, grid, axis, reverse):
    check(inputs(2, math.prod(grid), 130, 4, device), grid, axis, reverse)


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 3), st.sampled_from([1, 7, 64, 100]), st.integers(1, 6)),
    st.lists(st.integers(1, 30), min_size=2, max_size=2),
    st.tuples(st.integers(0, 1), st.booleans(), st.booleans()),
    st.sampled_from([(torch.float32, 1e-5), (torch.bfloat16, 2**-7), (torch.float16, 2**-9), (torch.float64, 1e-12)]),
)
def test_cpu_at_any_size_layout_type_and_direction(sizes, grid, flags, precision):
    x, *weights = inputs(sizes[0], math.prod(grid), *sizes[1:])
    x = x.to(precision[0]).mT.contiguous().mT if flags[2] else x.to(precision[0])
    weights = [weight.to(torch.promote_types(precision[0], torch.float32)) for weight in weights]
    check([x, *weights], grid, *flags[:2], tolerance=precision[1])


def test_the_same_bits_at_any_thread_count():
    before, runs = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        runs.append(results(convolve, inputs(3, 600, 64, 4), [600], 0, False))
    torch.set_num_threads(before)
    assert all(torch.equal(runs[0][name], runs[1][name]) for name in runs[0])


def test_opcheck(device):
    x, weights = (torch.randn(shape, device=device, requires_grad=True) for shape in ((1, 4, 3), (3, 3)))
    assert set(torch.library.opcheck(fused, (x, weights, [2, 2], 0, True)).values()) == {"SUCCESS"}
