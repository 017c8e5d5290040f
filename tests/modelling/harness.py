"""Runs one layer forwards and backwards on replicas, as a user of the layers would."""

from typing import NamedTuple

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl_addons.array_munging import repeat
from popxl_addons.patterns import apply_pre_alias_patterns


class Outcome(NamedTuple):
    outputs: np.ndarray  # one for each replica
    input_gradients: np.ndarray  # likewise, or None for token ids
    weights: dict  # host arrays by variable name, read back
    gradients: dict  # in the same form


def run_layer(layer, device, mapping, x, upstream=None, **others):
    """`mapping` takes the variables. `upstream` is the output's gradient."""
    replicas = layer.group.size
    ir = popxl.Ir(replication=replicas)
    feeds = {}

    def load(array):
        array = np.asarray(array)
        dtype = {"f": popxl.float32, "i": popxl.int32, "u": popxl.uint32}[array.dtype.kind]
        data, stream, tensor = addons.host_load(array, dtype, "input")
        feeds[stream] = repeat(data, replicas) if replicas > 1 else data
        return tensor

    with ir.main_graph:
        first, named = load(x), {name: load(array) for name, array in others.items()}
        factories, graph = layer.create_graph(first, **named)
        variables = factories.init()
        arguments = {graph.graph.inputs_by_name[name]: t for name, t in named.items()}
        call = graph.bind(variables).call_with_info(first, args=arguments)
        streams = {"output": addons.host_store(call.outputs[0])}
        if upstream is not None:
            wanted = dict(graph.args.to_dict())
            if first.dtype.is_floating_point:
                wanted["input"] = graph.graph.inputs[0]
            backward = addons.autodiff(graph, graph.graph.outputs[:1], list(wanted.values()))
            results = backward.call(load(upstream), args=backward.grad_graph_info.inputs_dict(call))
            streams.update(zip(wanted, map(addons.host_store, results)))
    apply_pre_alias_patterns(ir)

    with popxl.Session(ir, device) as session:
        session.write_variables_data(mapping(variables))
        outputs = session.run(feeds)
    found = {name: outputs[s].reshape(replicas, *s.shape) for name, s in streams.items()}
    # The SDK cannot read 8-bit variables back.
    readable = {name: v for name, v in variables.to_dict().items() if v.dtype != popxl.uint8}
    weights = {name: session.get_tensor_data(v) for name, v in readable.items()}
    gradients = {}
    for name in weights.keys() & found.keys():
        if variables[name].replica_grouping.num_groups == 1:
            np.testing.assert_array_equal(found[name], repeat(found[name][0], replicas))
            found[name] = found[name][0]
        gradients[name] = found[name]
    return Outcome(found["output"], found.get("input"), weights, gradients)


def greedy_tokens(model, ids, count):
    """What a Transformers model continues `ids` with, and the log-probabilities."""
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        do_sample=False,
        max_new_tokens=count,
        pad_token_id=model.config.eos_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(ids) :].tolist()
    return tokens, torch.cat(output.logits).log_softmax(1)[range(len(tokens)), tokens].tolist()
