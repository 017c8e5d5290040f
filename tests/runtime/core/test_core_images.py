"""Options that the image ops refuse. Their values and bad inputs are in the table of cases."""

import popxl
import pytest
from core_programs import program
from popart import popart_exception as PE
from popxl import ops


@pytest.mark.parametrize(
    "op, options, error, message",
    [
        (ops.conv, {"pad_type": "same"}, ValueError, "same_upper"),
        (ops.conv, {"padding": (1, 1)}, PE, "padding needs 4"),
        (ops.conv, {"padding": (0, 0, -1, 0)}, PE, "at least 0"),
        (ops.conv, {"stride": (1, 0)}, PE, "stride"),
        (ops.conv, {"stride": 2}, TypeError, "tuple"),
        (ops.conv, {"dilation": (5, 1)}, PE, r"spans \(6, 2\)"),
        (ops.conv, {"groups": 0}, PE, "groups=0"),
        (ops.conv, {"available_memory_proportions": [1.5]}, ValueError, "proportion"),
        (ops.conv, {"partials_types": ["double"]}, ValueError, "partials_types"),
        (ops.average_pool, {"auto_pad": "SAME"}, ValueError, "pad type"),
        (ops.average_pool, {"out_pads": (0, 1, 0, 0)}, NotImplementedError, "out_pads"),
        (ops.max_pool, {"in_dilations": (2, 1)}, NotImplementedError, "in_dilations"),
        (ops.max_pool, {"storage_order": "diagonal"}, ValueError, "storage_order"),
    ],
)
def test_bad_options_are_refused(op, options, error, message):
    with program():
        t = ops.init((1, 3, 5, 5), popxl.float32)
        kernel = ops.init((4, 3, 2, 2), popxl.float32) if op is ops.conv else (2, 2)
        with pytest.raises(error, match=message):
            op(t, kernel, **options)
