import numpy as np
import popxl
import pytest
import torch
from addons_programs import assert_close, program, random, spec, with_gradient
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants, trig_tables


def test_the_tables_are_right_to_the_last_position_in_float16():
    angles = np.arange(1024)[:, None] / 500 ** (np.arange(32) / 32)
    sin, cos = trig_tables(1024, 64, 500, "float16")
    assert sin.dtype == cos.dtype == np.float16
    np.testing.assert_allclose([sin, cos], [np.sin(angles), np.cos(angles)], rtol=0, atol=2**-11)
    with program():
        constants = trig_table_constants(5, 4, dtype=popxl.float16)
    assert [t.spec for t in constants] == [spec(5, 2, dtype=popxl.float16)] * 2


@pytest.mark.parametrize("batch_axis", [(), (1,), (2,)])
@pytest.mark.parametrize("rotary_dim", [None, 0, 4])
def test_interleaved_pairs_turn_by_tables_given_at_run_time(device, batch_axis, rotary_dim):
    width = rotary_dim or 6
    x, upstream, angles = (
        random(2, 3, 2, 6),
        random(2, 3, 2, 6, seed=1),
        random(*batch_axis, 3, width // 2),
    )
    found = with_gradient(
        device,
        lambda t, sin, cos: rotary_pos_embed(t, sin, cos, rotary_dim),
        *(a[None] for a in (x, upstream, np.sin(angles), np.cos(angles))),
    )
    leaf, angles = torch.tensor(x, requires_grad=True), torch.tensor(angles).unsqueeze(-2)
    even, odd, y = leaf[..., 0:width:2], leaf[..., 1:width:2], leaf.clone()
    y[..., 0:width:2] = even * angles.cos() - odd * angles.sin()
    y[..., 1:width:2] = odd * angles.cos() + even * angles.sin()
    y.backward(torch.tensor(upstream))
    assert_close(found[0], y)
    assert_close(found[1], leaf.grad)


@pytest.mark.parametrize(
    ("shape", "table", "width"),
    [((3, 2, 6), (3, 3), 6), ((1, 3, 2, 6), (3, 1), 3), ((1, 3, 2, 6), (3, 6), 6)],
)
def test_other_shapes_are_refused(shape, table, width):
    with program() as ir, pytest.raises(ValueError, match=r"batch|even"):
        ir.create_graph(rotary_pos_embed, spec(*shape), spec(*table), spec(*table), width)
