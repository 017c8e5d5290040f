"""A plain PopXL program: two replicas fit one linear map, each to its own half of every batch.

python -m popxl_torch examples/plain_popxl.py
"""

import numpy as np
import popxl
from popxl import ops

REPLICAS, ROWS, STEPS, RATE = 2, 16, 60, 0.1
TRUE_WEIGHT = np.array([[2.0], [-3.0], [0.5]], np.float32)


def squared_error(weight, x, y):
    error = x @ weight - y
    return ops.mean(error * error)


ir = popxl.Ir(replication=REPLICAS)
with ir.main_graph, popxl.in_sequence():
    x_stream = popxl.h2d_stream((ROWS, 3), popxl.float32, "x_stream")
    y_stream = popxl.h2d_stream((ROWS, 1), popxl.float32, "y_stream")
    x, y = ops.host_load(x_stream, "x"), ops.host_load(y_stream, "y")
    weight = popxl.variable(np.zeros((3, 1), np.float32), name="weight")

    forward = ir.create_graph(squared_error, weight, x, y)
    backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[:1])
    call = ops.call_with_info(forward, weight, x, y)
    (grad,) = ops.call(backward.graph, popxl.constant(1.0), inputs_dict=backward.inputs_dict(call))
    grad = ops.collectives.replicated_all_reduce(grad, op="mean")
    ops.scaled_add_(weight, grad, b=-RATE)

    loss_stream = popxl.d2h_stream((), popxl.float32, "loss_stream")
    ops.host_store(loss_stream, call.outputs[0])

generator = np.random.default_rng(0)
with popxl.Session(ir, "ipu_model") as session:
    for step in range(STEPS):
        batch = generator.standard_normal((REPLICAS, ROWS, 3), np.float32)
        losses = session.run({x_stream: batch, y_stream: batch @ TRUE_WEIGHT})[loss_stream]
        if step % 20 == 0:
            print(f"step {step}: loss {losses.mean():.4f}")
print("weight:", *(f"{value:.2f}" for value in session.get_tensor_data(weight).flat))
