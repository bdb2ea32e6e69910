import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from otx_opt import InputError
from otx_opt.modifiers.passes.number_formats import formats_in
from otx_opt.modifiers.passes.rounding import Rounding
from otx_opt.network.conversion import convert
from otx_opt.runtimes.openvino import CompiledModel


def number_format(name, **fields):
    return formats_in({"name": name} | {f"weight_{key}": value for key, value in fields.items()})["weight"]


def signed(magnitudes):
    return np.unique([sign * each for each in magnitudes for sign in (-1, 1)])


# Every value of each format, from its bits. The minifloats have 3 for the exponent, with a bias of 3, and 2 more.
GRIDS = [
    (number_format("integer", width=4, frac_width=2), np.arange(-8, 8) / 4),
    (number_format("fixed", width=4, frac_width=6), np.arange(-8, 8) / 64),
    (number_format("integer", width=6, frac_width="NA"), np.arange(-32, 32) / 8),
    (
        number_format("minifloat_ieee", width=6, exponent_width=3),
        signed(2.0 ** (max(e, 1) - 3) * ((e > 0) + m / 4) for e in range(8) for m in range(4)),
    ),
    (
        number_format("minifloat_denorm", width=6, exponent_width=3),
        signed(2.0 ** (e - 3) * m / 4 for e in range(8) for m in range(4)),
    ),
    (number_format("log", width=4, exponent_bias=5), signed(2.0 ** (e - 5) for e in range(8))),
    (number_format("binary", width=1, bipolar=1), np.array([-1, 1])),
    (number_format("ternary", width=2, mean=2 / 3), np.array([-1, 0, 1])),
]
BLOCKS = number_format("block_fp", width=4, exponent_width=4, block_size=[1, 3])
VALUES = st.lists(st.floats(-40, 40, width=32) | st.floats(-0.25, 0.25, width=32), min_size=1, max_size=12)


@pytest.mark.parametrize(("kind", "grid"), GRIDS)
def test_a_formats_own_values_stay(kind, grid):
    assert kind.round(torch.tensor(grid).float()).tolist() == grid.tolist()


@pytest.mark.parametrize(("kind", "grid"), GRIDS)
@given(values=VALUES)
def test_rounding_is_monotonic_and_finds_the_nearest_value(kind, grid, values):
    values = np.sort(np.float32(values))
    rounded = kind.round(torch.from_numpy(values)).numpy()
    assert np.isin(rounded, grid).all()
    assert (np.diff(rounded) >= 0).all()
    np.testing.assert_array_equal(np.abs(rounded - np.float64(values)), np.abs(grid[:, None] - values).min(0))


def test_a_block_shares_the_exponent_of_its_largest_value():
    values = torch.tensor([[3.1, 0.3, -1.2, 0.11, 0.05], [1.0, 0.3, 0.0, 0.0, 0.0]])
    assert BLOCKS.round(values).tolist() == [[3, 0.5, -1, 7 / 64, 3 / 64], [7 / 8, 2 / 8, 0, 0, 0]]


@given(st.lists(st.floats(-40, 40, width=32), min_size=3, max_size=3))
def test_block_float_properties(values):
    values = torch.tensor(sorted(values))
    assume(values.abs().max() > 0.01)
    rounded, step = BLOCKS.round(values), 2 ** math.ceil(math.log2(values.abs().max())) / 8
    assert (rounded.diff() >= 0).all()
    assert ((rounded - values.clamp(-7 * step, 7 * step)).abs() <= step / 2).all()
    # A largest value that became a power of two takes the next lower exponent, in which it saturates.
    assert torch.equal(BLOCKS.round(rounded), rounded) or rounded.abs().max() == 4 * step


def test_binary_and_ternary_variants():
    values = torch.tensor([-2.0, -0.2, 0.0, 0.6, 1.2])
    assert number_format("binary", bipolar=0).round(values).tolist() == [0, 0, 0, 1, 1]
    assert number_format("ternary", max=2, median=9).round(values).tolist() == [-1, -1, 0, 1, 1]
    assert number_format("ternary", median=1).round(values).tolist() == [-1, 0, 0, 0, 1]
    assert number_format("ternary", mean=0.5, scaling_factor=True).round(values).tolist() == [-0.5, 0, 0, 0.5, 0.5]
    stochastic, halves = number_format("binary", stochastic=True), torch.full((4000,), 0.5)
    torch.manual_seed(0)
    assert float(stochastic.round(halves, training=True).mean()) == pytest.approx(0.5, abs=0.05)
    assert stochastic.round(halves).min() == 1


@pytest.mark.parametrize(
    "kind", [*(kind for kind, _ in GRIDS[2:]), BLOCKS, number_format("log", width=8, exponent_bias=128)]
)
def test_gradients_pass_straight_through_and_openvino_rounds_alike(kind):
    powers = 2.0 ** torch.arange(-9, 6)
    values = torch.cat([powers, powers.nextafter(torch.zeros(1)), torch.linspace(-9, 9, 101), torch.zeros(1)])[None]
    leaf = values.clone().requires_grad_()
    rounded = Rounding(kind)(leaf)
    assert torch.equal(rounded, kind.round(values))
    assert (torch.autograd.grad(rounded.sum(), leaf)[0] == 1).all()
    np.testing.assert_array_equal(
        CompiledModel(convert(Rounding(kind).eval(), values))(values.numpy()), rounded.detach()
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "block_log", "weight_width": 4}, "does not simulate 'block_log'. Valid: integer"),
        ({"name": "integer", "weight_widht": 4}, "Did you mean 'weight_width'"),
        ({"name": "minifloat_ieee", "weight_width": 8}, "weight_exponent_width is required"),
    ],
)
def test_bad_formats(config, message):
    with pytest.raises(InputError, match=message):
        formats_in(config)
