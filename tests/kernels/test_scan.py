import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedaim.ssm_kernels import operators, selective_scan_fn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
SEQUENCES = ("u", "delta", "z", "B", "C")


def inputs(batch, channels, length, states, groups=None, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    matrix = (batch, groups, states, length) if groups else (batch, states, length)
    return {
        **{name: normal(batch, channels, length) for name in ("u", "delta", "z")},
        "A": -normal(channels, states).exp(),
        "B": normal(*matrix),
        "C": normal(*matrix),
        "D": normal(channels),
        "delta_bias": normal(channels) - 2,
    }


def outputs_and_gradients(tensors, scan=selective_scan_fn, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    y, last = scan(**leaves, **{"delta_softplus": True, **options}, return_last_state=True)
    # Weights that every type holds exactly.
    y_weights, last_weights = ((torch.arange(x.numel()) * 7 % 11 - 5).view(x.shape).to(x) / 4 for x in (y, last))
    gradients = torch.autograd.grad([y, last], list(leaves.values()), [y_weights, last_weights])
    return {"y": y, "last": last, **{f"d{name}": g for name, g in zip(leaves, gradients, strict=True)}}


def assert_close(got, expected, tolerance=1e-4):
    for name, right in expected.items():
        error = (got[name].double() - right).abs().max()
        assert got[name].shape == right.shape
        assert error <= tolerance * right.abs().max() + 1e-30, f"{name}: {error} of {right.abs().max()}"


def check(tensors, tolerance=1e-4, **options):
    got = outputs_and_gradients(tensors, **options)
    assert_close(got, outputs_and_gradients({k: v.double() for k, v in tensors.items()}, **options), tolerance)
    return got


def test_a_case_worked_by_hand(device):
    # dt = 1 and A = -ln 2 halve the state: h = 1, 2.5, 4.25.
    for dtype in (torch.float32, torch.float64):
        u = torch.tensor([[[1.0, 2.0, 3.0]]], dtype=dtype, device=device)
        ones, A = torch.ones_like(u), u.new_tensor([[-math.log(2)]])
        y = selective_scan_fn(u, ones, A, ones, 2 * ones, D=u.new_tensor([10.0]))
        assert y.flatten().tolist() == pytest.approx([12, 25, 38.5])


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 1, 5), (2, 3, 7, 2), (1, 2, 67, 3), (1, 9, 3, 16)])
def test_awkward_sizes(device, shape):
    check(inputs(*shape, device=device))


def test_the_block_sizes_for_many_sequences(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fedaim.ssm_kernels.triton_scan.launch.ENOUGH_STATES", 0)
    check(inputs(2, 9, 19, 16, device=device))


def test_groups_and_constant_matrices(device):
    tensors = inputs(1, 6, 5, 2, groups=2, device=device)
    check(tensors)
    check({**tensors, "C": tensors["C"][:, 0]})
    check({**tensors, "B": tensors["A"].cos()})


def test_without_the_optional_arguments(device):
    tensors = {k: v for k, v in inputs(1, 3, 6, 2, device=device).items() if k not in ("D", "z", "delta_bias")}
    check({**tensors, "delta": tensors["delta"].abs()}, delta_softplus=False)


def test_strided_input(device):
    tensors = inputs(2, 4, 18, 2, device=device)
    tensors |= {name: tensors[name][..., ::2] for name in SEQUENCES}
    tensors |= {name: tensors[name].mT.contiguous().mT for name in ("u", "B", "A")}
    check({**tensors, "z": tensors["z"][:1].expand(2, -1, -1)})


@pytest.mark.parametrize(("scale", "shift"), [(1, -25), (1, 12), (100, 0), (1e6, 0)])
def test_extreme_steps(device, scale, shift):
    tensors = inputs(1, 2, 35, 2, device=device)
    check({**tensors, "delta": scale * tensors["delta"] + shift, "z": 40 * tensors["z"]})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_half_precision_loses_only_its_final_rounding(device, dtype, tolerance):
    tensors = inputs(1, 8, 17, 2, device=device)
    got = check({**tensors, **{name: tensors[name].to(dtype) for name in SEQUENCES}}, tolerance)
    assert (got["y"].dtype, got["du"].dtype, got["last"].dtype) == (dtype, dtype, torch.float32)


def test_a_state_beyond_float16_gives_a_finite_output(device):
    u = torch.full((1, 1, 8), 200.0, dtype=torch.float16, device=device)
    y, last = selective_scan_fn(u, u, torch.zeros(1, 1, device=device), u, u * 2**-20, return_last_state=True)
    assert last.item() == 8 * 200**3
    assert y[0, 0, -1].item() == pytest.approx(8 * 200**4 / 2**20, rel=1e-3)


@pytest.mark.parametrize(("axis", "reverse"), [(2, True), (1, False), (0, True)])
def test_a_direction_equals_scanning_a_rearranged_copy(device, axis, reverse):
    grid = (2, 3, 6)
    order = torch.arange(36).view(grid).movedim(axis, -1).flatten()
    order = order.flip(0) if reverse else order

    def on_a_copy(**arguments):
        y, last = selective_scan_fn(**{**arguments, **{name: arguments[name][..., order] for name in SEQUENCES}})
        return y[..., order.argsort()], last

    tensors = inputs(1, 2, 36, 2, device=device)
    expected = outputs_and_gradients({k: v.double() for k, v in tensors.items()}, on_a_copy)
    assert_close(outputs_and_gradients(tensors, grid=grid, axis=axis, reverse=reverse), expected)


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 75), st.integers(1, 19), st.integers(1, 2)),
    st.lists(st.integers(1, 13), min_size=2, max_size=2),
    st.tuples(st.integers(0, 1), st.booleans(), st.booleans()),
    st.sampled_from([(torch.float32, 1e-4), (torch.bfloat16, 2**-7), (torch.float16, 2**-9)]),
)
def test_cpu_at_any_size_layout_type_and_direction(sizes, grid, flags, precision):
    (batch, per_group, states, groups), (axis, reverse, channels_last) = sizes, flags
    tensors = inputs(batch, per_group * groups, math.prod(grid), states, groups)
    tensors |= {name: tensors[name].to(precision[0]) for name in SEQUENCES}
    if channels_last:
        tensors |= {name: tensors[name].mT.contiguous().mT for name in SEQUENCES}
    check(tensors, precision[1], grid=grid, axis=axis, reverse=reverse)


def test_cpu_does_not_drift_over_a_long_sequence_of_small_steps():
    tensors = inputs(1, 8, 4096, 4)
    check({**tensors, "delta": tensors["delta"] - 6})


@pytest.mark.parametrize("name", ["u", "delta", "A", "z"])
def test_nan_is_not_hidden(device, name):
    tensors = inputs(1, 1, 2, 1, device=device)
    tensors[name].fill_(math.nan)
    assert selective_scan_fn(**tensors, delta_softplus=True).isnan().all()


def test_the_same_bits_on_every_run_and_thread_count():
    before = torch.get_num_threads()
    runs = []
    for threads in (1, 2, 2):
        torch.set_num_threads(threads)
        runs.append(
            outputs_and_gradients(inputs(3, 200, 150, 16, device="cuda" if torch.cuda.is_available() else "cpu"))
        )
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert all(torch.equal(runs[0][name], run[name]) for run in runs for name in run)


def test_backward_keeps_no_state_for_every_step():
    tensors = {name: tensor.requires_grad_() for name, tensor in inputs(2, 64, 512, 16).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        selective_scan_fn(**tensors)
    assert sum(saved) - sum(t.numel() for t in tensors.values()) <= tensors["u"].numel() / 4


@pytest.mark.slow
@pytest.mark.parametrize("gated", [True, False])
def test_opcheck(device, gated):
    t = {name: tensor.requires_grad_() for name, tensor in inputs(1, 2, 4, 2, groups=1, device=device).items()}
    optional = (t["D"], t["z"], t["delta_bias"]) if gated else (None,) * 3
    arguments = (t["u"], t["delta"], t["A"], t["B"], t["C"], *optional, True, [2, 2], 0, True, True)
    assert set(torch.library.opcheck(operators.scan, arguments).values()) == {"SUCCESS"}


def test_compiles_to_one_graph_and_runs_under_autocast():
    tensors = inputs(2, 9, 11, 4)
    compiled = torch.compile(selective_scan_fn, fullgraph=True, backend="aot_eager")
    assert_close(outputs_and_gradients(tensors, compiled), outputs_and_gradients(tensors), 0)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = torch.eye(9) @ tensors["u"]
        y = selective_scan_fn(**{**tensors, "u": mixed}, delta_softplus=True)
    assert y.dtype == torch.bfloat16
    assert_close({"y": y}, {"y": selective_scan_fn(**tensors, delta_softplus=True)}, 0.02)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"u": torch.ones(4, 5)}, ValueError, "u must be"),
        ({"delta": torch.ones(2, 5, 4)}, ValueError, r"delta must have the shape \(2, 4, 5\)"),
        ({"A": torch.ones(4, 3, dtype=torch.complex64)}, TypeError, "A must be a real"),
        ({"A": torch.ones(3, 4)}, ValueError, "channels = 4"),
        ({"B": torch.ones(2, 5, 3)}, ValueError, "B must be"),
        ({"C": torch.ones(2, 3, 3, 5)}, ValueError, "groups that divide 4"),
        ({"D": torch.ones(4, device="meta")}, ValueError, "D is on meta"),
        ({"grid": (2, 3)}, ValueError, "does not fit the length 5"),
    ],
)
def test_wrong_arguments_are_named(change, error, words):
    with pytest.raises(error, match=words):
        selective_scan_fn(**{**inputs(2, 4, 5, 3), **change})


def test_works_without_triton():
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch; from fedaim.ssm_kernels import selective_scan_fn\n"
        "x = torch.ones(1, 1, 2); print(selective_scan_fn(x, x, torch.zeros(1, 1), x, x).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[[[1.0, 2.0]]]\n"
