"""What the SDK refuses is an error here. What it would silently get wrong is a warning."""

import re
import warnings

import addons_traps as traps
import numpy as np
import pytest
import torch
from addons_programs import assert_close, random, with_gradient
from popart import popart_exception
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss

from popxl_torch.engine.ir.notices import PortabilityWarning
from popxl_torch.fast import Device

TRAPS = {
    traps.pairing_by_position: (PortabilityWarning, "pair by name"),
    traps.packing_in_another_order: (PortabilityWarning, "pair by name"),
    traps.second_dotted_insert: (ValueError, "overwrite=True"),
    traps.key_hidden_by_a_method: (TypeError, "Write tree['values']"),
    traps.child_called_twice: (ValueError, "a new module for each use"),
    traps.group_axis_with_one_shard: (ValueError, "pass data[0]"),
    traps.slices_loaded_from_default_buffers: (popart_exception, "shard_over_dict=False"),
    traps.accumulators_without_groupings: (PortabilityWarning, "factories.replica_groupings"),
    traps.counter_in_the_norm: (PortabilityWarning, "only the tree's `accum`"),
    traps.counter_in_a_reduction: (PortabilityWarning, "only the tree's `accum`"),
    traps.handle_without_its_shard_group: (ValueError, "row_offset, shard_group)"),
    traps.handle_with_another_shard_group: (ValueError, "row_offset, shard_group)"),
    traps.patterns_left_out: (popart_exception, "apply_pre_alias_patterns(ir)"),
    traps.patterns_left_out_of_a_gradient: (popart_exception, "apply_pre_alias_patterns(ir)"),
    traps.patterns_before_differentiating: (PortabilityWarning, "apply_pre_alias_patterns last"),
    traps.label_outside_every_shard: (PortabilityWarning, "Pass it as ignore_index"),
    traps.ignore_index_not_shifted: (PortabilityWarning, "first class from ignore_index"),
    traps.labels_shifted_like_tokens: (PortabilityWarning, "not by Embedding.offsets"),
    traps.angles_computed_in_float16: (PortabilityWarning, "in float32 or wider"),
    traps.mistyped_checkpoint: (PortabilityWarning, "svaed, which does not exist"),
    traps.saving_twice_to_one_folder: (FileExistsError, "a folder of its own"),
    traps.unordered_loops: (PortabilityWarning, "in_sequence()"),
    traps.strided_all_reduce_graph: (popart_exception, "Call replicated_all_reduce_strided on"),
    traps.plain_all_reduce_closes_a_region: (
        PortabilityWarning,
        "2 times too large. Open a split region with replicated_all_reduce_identical_inputs, "
        "and close it with replicated_all_reduce_identical_grad_inputs",
    ),
    traps.four_bit_weights_in_float32: (PortabilityWarning, "Use float16"),
    traps.load_handle_for_an_input_added_after_autodiff: (PortabilityWarning, "batch_serialise."),
}
each_trap = pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.__name__)


@pytest.fixture(autouse=True)
def warnings_stop_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("error", PortabilityWarning)


@each_trap
def test_the_mistake_is_rejected_with_advice(trap):
    kind, advice = TRAPS[trap]
    with pytest.raises(kind, match=re.escape(advice)):
        trap(right=False)


@each_trap
def test_its_corrected_twin_computes_what_it_means_to(trap):
    assert_close(*trap(right=True))


def test_a_warning_points_at_the_users_line():
    with pytest.warns(PortabilityWarning) as caught:
        traps.counter_in_the_norm(right=False)
    assert [w.filename for w in caught if w.category is PortabilityWarning] == [traps.__file__]


def test_a_refused_save_keeps_the_earlier_checkpoint():
    with pytest.raises(FileExistsError):
        traps.saving_twice_to_one_folder(right=False)
    assert_close(np.load("first/model/w.npz")["w"], traps.X)


def test_fast_mode_runs_the_graph_that_the_sdk_mixes_up():
    assert_close(*traps.strided_all_reduce_graph(right=False, device=Device("cpu")))


def test_a_stray_label_has_no_loss_but_the_softmax_of_every_column_as_its_gradient():
    logits = random(1, 1, 4)
    with pytest.warns(PortabilityWarning, match="outside every shard"):
        loss, grad = with_gradient(
            "ipu_model", cross_entropy_sharded_loss, logits, np.float32([1]), np.int32([[-100]])
        )
    assert loss == 0
    assert_close(grad, torch.tensor(logits[0]).softmax(1))
