"""GPT-J from the addons' own layers, split as Graphcore's application splits it."""

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Embedding, LayerNorm, Linear
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants

TP, DP, SEQUENCE, MICRO_BATCH, LOSS_SCALE = 2, 2, 8, 2, 64.0
ATTENTION_PIECES = 2


def tp_group():
    return popxl.gir().replica_grouping(stride=1, group_size=TP)


def dp_group():
    return tp_group().transpose()


def split_region(x, *functions):
    x = replicated_all_reduce_identical_inputs(x, group=tp_group())
    for function in functions:
        x = function(x)
    return replicated_all_reduce_identical_grad_inputs(x, group=tp_group())


class Embeddings(addons.Module):
    def __init__(self, config):
        super().__init__()
        self.word = Embedding(popxl.float32, config.vocab_size, config.n_embd, 0, dp_group())

    def build(self, words):
        return replicated_all_reduce_identical_grad_inputs(self.word(words), group=tp_group())


def attend(q, k, v, mask):
    return ops.softmax(q @ k / np.sqrt(q.shape[-1]) + mask, -1) @ v


class Block(addons.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.called_grad_info = config, {}
        width = config.n_embd
        self.ln_1 = LayerNorm()
        self.qkv = Linear(3 * width // TP, False, dp_group())
        self.out = Linear(width, False, dp_group())
        self.up = Linear(4 * width // TP, True, dp_group())
        self.down = Linear(width, False, dp_group())

    def build(self, x, seed):
        h = self.ln_1(x)
        attended = split_region(h, self.qkv, self.attention, self.out)
        fed = split_region(h, self.up, ops.gelu, self.down)
        bias = self.add_variable_input("bias", lambda: np.zeros(x.shape[1]), x.dtype)
        return x + attended + ops.dropout(fed + bias, seed, 0.0)

    def attention(self, qkv):
        shape = (MICRO_BATCH, SEQUENCE, self.config.n_head // TP, -1)
        q, k, v = (t.reshape(shape) for t in ops.split(qkv, 3, 1))
        tables = trig_table_constants(SEQUENCE, self.config.rotary_dim)
        q, k = (rotary_pos_embed(t, *tables, self.config.rotary_dim) for t in (q, k))
        q, k, v = q.transpose((0, 2, 1, 3)), k.transpose((0, 2, 3, 1)), v.transpose((0, 2, 1, 3))
        mask = popxl.constant(-1e4 * np.triu(np.ones((SEQUENCE, SEQUENCE)), 1), q.dtype)

        queries, masks = ops.split(q, ATTENTION_PIECES, 2), ops.split(mask, ATTENTION_PIECES)
        piece = popxl.gir().create_graph(attend, queries[0], k, v, masks[0])
        gradient = addons.autodiff(piece, grads_required=piece.inputs[:3])
        self.called_grad_info[piece] = addons.recompute_graph(gradient).grad_graph_info
        pieces = [ops.call(piece, q, k, v, rows)[0] for q, rows in zip(queries, masks)]
        return ops.concat(pieces, 2).transpose((0, 2, 1, 3)).reshape((MICRO_BATCH * SEQUENCE, -1))


class Head(addons.Module):
    def __init__(self, config):
        super().__init__()
        self.ln_f = LayerNorm()
        self.head = Linear(config.vocab_size // TP, True, dp_group())

    def build(self, x):
        return self.head(replicated_all_reduce_identical_inputs(self.ln_f(x), group=tp_group()))


class HeadLossAndGradient(addons.Module):
    def build(self, x, labels, config):
        weights, forward = Head(config).create_graph(x)
        site = forward.bind(self.add_variable_inputs("fwd", weights)).call_with_info(x)
        (logits,) = site.outputs
        loss = popxl.gir().create_graph(
            cross_entropy_sharded_loss, logits, labels, replica_grouping=tp_group()
        )
        loss_site = ops.call_with_info(loss, logits, labels)

        # Both graphs are differentiated after they have been called.
        loss_gradient = addons.autodiff(loss, grads_required=loss.inputs[:1])
        saved = loss_gradient.grad_graph_info.inputs_dict(loss_site)
        (dlogits,) = loss_gradient.call(LOSS_SCALE, args=saved)
        accumulators, backward = addons.autodiff_with_accumulation(
            forward,
            forward.args.tensors,
            grads_required=forward.graph.inputs[:1],
            replica_groupings=weights.replica_groupings,
        )
        bound = backward.bind(self.add_variable_inputs("bwd", accumulators))
        (dx,) = bound.call(dlogits, args=backward.grad_graph_info.inputs_dict(site))
        return loss_site.outputs[0], dx


def host_weights(model):
    """The weights of Transformers' GPT-J, by the keys and in the host shapes of these layers."""

    def whole(parameter):
        return parameter.detach().numpy().copy()

    def split(parameter, axis):
        return addons.shard(whole(parameter).T, TP, axis)

    rows = TP * Embedding.get_vocab_shard_size(model.config.vocab_size, TP)
    table = addons.pad_axis(whole(model.transformer.wte.weight), rows, 0)
    weights = {
        "embeddings.0.word.weight": addons.shard(table, TP, 0),
        "head.0.ln_f.weight": whole(model.transformer.ln_f.weight),
        "head.0.ln_f.bias": whole(model.transformer.ln_f.bias),
        "head.0.head.weight": split(model.lm_head.weight, 1),
        "head.0.head.bias": split(model.lm_head.bias, 0),
    }
    for n, block in enumerate(model.transformer.h):
        projections = block.attn.q_proj, block.attn.k_proj, block.attn.v_proj
        own = {
            "ln_1.weight": whole(block.ln_1.weight),
            "ln_1.bias": whole(block.ln_1.bias),
            "qkv.weight": np.concatenate([split(p.weight, 1) for p in projections], -1),
            "out.weight": split(block.attn.out_proj.weight, 0),
            "up.weight": split(block.mlp.fc_in.weight, 1),
            "up.bias": split(block.mlp.fc_in.bias, 0),
            "down.weight": split(block.mlp.fc_out.weight, 0),
            "bias": whole(block.mlp.fc_out.bias),
        }
        weights.update({f"blocks.{n}.{key}": data for key, data in own.items()})
    return weights
