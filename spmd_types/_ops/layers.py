"""Neural network layers: normalisation, attention, convolution, pooling and resampling."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from .._core.rules.sharding import DimMap, Labels, Stretch, Whole
from .labels import (
    WHOLE,
    Labeller,
    Rule,
    aligned,
    along,
    broadcast_shape,
    leading,
    padded,
    relate,
    without,
)
from .op import BoundCall, Op, rows

_STATISTICS = Whole("each rank would normalise by the statistics of its own piece")
_BATCH_STATISTICS = Whole(
    "each rank would normalise by the statistics of its own piece of the batch, "
    "which differs from what the model does in one process",
    help="use nn.GroupNorm, or normalise by sums that are reduced over `{axis}`; or, if statistics "
    'for each rank are what you want, name "{axis}" in the `local_axes` of set_current_mesh',
)
_WINDOW = Whole("its window would stop at the edge of each rank's piece")
_KEYS = Whole(
    "each query must see every key",
    help='gather the keys and values first: all_gather(x, "{axis}", src=S(dim), dst=R)',
)
_CAUSAL = Whole(
    "with is_causal=True, each rank would take its queries for the first of the sequence",
    help="pass an attn_mask that is sharded like the queries",
)
_PACKED = Whole(
    "the offsets of the packed sequences count the tokens of this rank alone",
    help="run attention under spmd.local(), and declare the sharding of what comes out",
)


def _layer_norm(call: BoundCall) -> DimMap | None:
    ndim, shape = call["input"].ndim, call["normalized_shape"]
    count = 1 if isinstance(shape, int) else len(shape)
    labels = without(ndim, list(range(ndim - count, ndim)), _STATISTICS)
    return relate(call, {"input": labels}, labels)


def _by_channel(call: BoundCall, labels: Labels) -> DimMap | None:
    vectors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), labels[1:2])
    return relate(call, {"input": labels, **vectors}, lambda t: labels if t.ndim > 1 else [1])


def _batch_norm(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    if not call["training"]:
        return _by_channel(call, range(ndim))
    return _by_channel(call, [_BATCH_STATISTICS, 1, *[_BATCH_STATISTICS] * (ndim - 2)])


def _instance_norm(call: BoundCall) -> DimMap | None:
    ndim = call["input"].ndim
    if not call.get("training", True):
        return _by_channel(call, range(ndim))
    batch = 0 if call["running_mean"] is None else _BATCH_STATISTICS
    return _by_channel(call, [batch, 1, *[_STATISTICS] * (ndim - 2)])


def _recurrent(call: BoundCall) -> DimMap | None:
    if call["input"].ndim != 3:
        return None  # Packed sequences have no batch dim.
    state = [WHOLE, 0, WHOLE]
    steps = [0, WHOLE, WHOLE] if call["batch_first"] else state
    return relate(call, {"input": steps, "hx": state}, steps, state)


def _recurrent_cell(call: BoundCall) -> DimMap | None:
    return relate(call, dict.fromkeys(("input", "hx"), padded([0])), padded([0]))


def _group_norm(call: BoundCall) -> DimMap | None:
    labels = [0, *[_STATISTICS] * (call["input"].ndim - 1)]
    return relate(call, {"input": labels}, labels)


def _running_statistics(call: BoundCall) -> str:
    training = call.get("training", "instance" in call.op.name)
    return "running_mean running_var" if training else ""


def _affine_part(call: BoundCall) -> str:
    """Without a weight, the normalised input is added to the bias on every rank."""
    returns_statistics = call.op.name.startswith("native")
    return "" if call["weight"] is None or returns_statistics else "weight bias"


def _attention(call: BoundCall) -> DimMap | None:
    tensors = {name: call[name] for name in ("query", "key", "value")}
    full = broadcast_shape(tensor.shape[:-2] for tensor in reversed(tensors.values()))
    dims = range(len(full))
    batch = {name: aligned(tensor.shape[:-2], full, dims) for name, tensor in tensors.items()}
    for name in ("key", "value"):
        if call["enable_gqa"] and tensors[name].shape[-3] == 1:
            batch[name][-1] = Stretch(dims[-1])
    queries = _CAUSAL if call["is_causal"] else "query"
    scores = [*full, call["query"].shape[-2], call["key"].shape[-2]]
    inputs: dict[str, Labeller] = {
        "query": [*batch["query"], queries, WHOLE],
        "key": [*batch["key"], _KEYS, WHOLE],
        "value": [*batch["value"], _KEYS, "feature"],
        "attn_mask": lambda mask: aligned(mask.shape, scores, [*dims, queries, _KEYS]),
    }
    return relate(call, inputs, [*dims, queries, "feature"])


def _packed_attention(call: BoundCall) -> DimMap | None:
    """Tensors are (tokens, heads, features). Also returns (..., heads, tokens) and a seed."""
    heads: Labels = [_PACKED, "head", WHOLE]
    shared: Labels = [_PACKED, Stretch("head") if call["key"].shape[1] == 1 else "head", WHOLE]
    inputs = {"query": heads, "key": shared, "value": shared}
    dims = relate(
        call, inputs, heads, lambda t: ["head" if d == t.ndim - 2 else None for d in range(t.ndim)]
    )
    return dims and dims._replace(byproducts=frozenset({2}))


def _multi_head_attention(call: BoundCall) -> DimMap | None:
    """Tensors are (sequence, batch, features), and a 3-d mask is (batch * heads, ...)."""
    if call["query"].ndim < 3:
        return relate(call, {}, padded(()))
    tokens = [WHOLE, "batch", WHOLE]
    inputs: dict[str, Labeller] = dict.fromkeys(("query", "key", "value"), tokens)
    inputs |= dict.fromkeys(("key_padding_mask", "static_k", "static_v"), padded(["batch"]))
    inputs["attn_mask"] = lambda mask: ["batch", WHOLE, WHOLE][-mask.ndim :]
    return relate(call, inputs, tokens, padded(["batch"]))


def _per_dim(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * count if len(values) == 1 else values


def _tiled(call: BoundCall, kernel: Sequence[int], stride: Any) -> Labels:
    """Labels for the last dims of `input`. Windows that tile a piece never cross its edge."""
    count = len(kernel)
    padding = call.get("padding", 0)
    settings = zip(
        call["input"].shape[-count:],
        kernel,
        _per_dim(stride, count),
        _per_dim(padding, count),
        _per_dim(call.get("dilation", 1), count),
        strict=True,
    )
    return [
        ("space", dim)
        if (pad in (0, "valid") or (pad == "same" and width == 1))
        and (width - 1) * gap < step
        and size % step == 0
        else _WINDOW
        for dim, (size, width, step, pad, gap) in enumerate(settings)
    ]


def _convolution(call: BoundCall) -> DimMap | None:
    weight = call["weight"]
    batch = ["batch"] * (call["input"].ndim == weight.ndim)
    transposed = call.get("transposed", "transpose" in call.op.name)
    window = [_WINDOW] * (weight.ndim - 2)
    space = window if transposed else _tiled(call, weight.shape[2:], call.get("stride", 1))
    read: Hashable = "in"
    kernel: list[Hashable] = ["out", "in"]
    if call.get("groups", 1) > 1:
        # `groups` is a local size too: each rank has some of the groups, whole.
        read, kernel = "out", ["out", WHOLE]
    elif transposed:
        kernel.reverse()
    inputs: dict[str, Labels] = {
        "input": [*batch, read, *space],
        "weight": [*kernel, *window],
        "bias": ["out"],
    }
    return relate(call, inputs, [*batch, "out", *space], summed=["in"], addends="bias")


def _spatial(count: int, others: str = "") -> Rule:
    """The rule of an operation that slides over the last `count` dims."""

    def rule(call: BoundCall) -> DimMap | None:
        labels = without(call["input"].ndim, list(range(-count, 0)), _WINDOW)
        return relate(call, dict.fromkeys(["input", *others.split()], labels), labels)

    return rule


def _pooling(count: int) -> Rule:
    def rule(call: BoundCall) -> DimMap | None:
        if len(call.outputs) > 1:  # The indices count positions in the piece.
            return _spatial(count)(call)
        if "adaptive" in call.op.name:
            sizes = _per_dim(call["output_size"], count)
            space: Labels = [_WINDOW if size else ("space", at) for at, size in enumerate(sizes)]
        else:
            kernel = _per_dim(call["kernel_size"], count)
            space = _tiled(call, kernel, call["stride"] or kernel)
        labels = [*range(call["input"].ndim - count), *space]
        return relate(call, {"input": labels}, labels)

    return rule


def _patches(call: BoundCall) -> DimMap | None:
    """Channels are the outer part of the dim that holds a patch."""
    image = call["input"] if "unfold" in call.op.name or "im2" in call.op.name else call.outputs[0]
    return leading(image.ndim - 2)(call)


def _grid_sample(call: BoundCall) -> DimMap | None:
    points = range(2, call["input"].ndim)
    inputs: dict[str, Labeller] = {"input": padded([0, 1]), "grid": [0, *points, WHOLE]}
    return relate(call, inputs, [0, 1, *points])


def _pools(count: int) -> list[Op]:
    kind, rule = f"{count}d", _spatial(count)
    pooling, window = _pooling(count), "input kernel_size stride padding"
    return [
        *rows(f"avg_pool{kind}", window, "input", dims=pooling),
        *rows(f"max_pool{kind}", f"{window} dilation", dims=pooling),
        *rows(f"lp_pool{kind}", "input norm_type kernel_size stride", dims=pooling),
        *rows(f"adaptive_avg_pool{kind}", "input output_size", "input", dims=pooling),
        *rows(f"adaptive_max_pool{kind}", "input output_size", dims=pooling),
        *rows(f"max_pool{kind}_with_indices adaptive_max_pool{kind}_with_indices", dims=rule),
        *rows(f"max_unpool{kind}", "input indices", "input", dims=_spatial(count, "indices")),
        *rows(f"reflection_pad{kind} replication_pad{kind}", "input", "input", dims=rule),
        *rows(f"upsample_nearest{kind}", "input", "input", dims=rule),
    ]


_CONVOLUTION = "input bias | weight bias"
_RUNNING = "running_mean running_var"
_TRAINING = {"use_input_stats": "training"}

ROWS = [
    *rows(
        "layer_norm native_layer_norm",
        "input normalized_shape weight bias",
        _affine_part,
        dims=_layer_norm,
    ),
    *rows("rms_norm", "input normalized_shape weight", "weight", dims=_layer_norm),
    *rows("_fused_rms_norm", "input normalized_shape weight", dims=_layer_norm),
    *rows("group_norm", "input num_groups weight bias", _affine_part, dims=_group_norm),
    *(
        Op(name, params, _affine_part, dims, writes=_running_statistics, aliases=_TRAINING)
        for name, params, dims in [
            ("F.batch_norm", f"input {_RUNNING} weight bias training", _batch_norm),
            ("batch_norm", f"input weight bias {_RUNNING} training", _batch_norm),
            ("native_batch_norm", f"input weight bias {_RUNNING} training", _batch_norm),
            ("F.instance_norm", f"input {_RUNNING} weight bias training", _instance_norm),
            ("instance_norm", f"input weight bias {_RUNNING} training", _instance_norm),
        ]
    ),
    *rows("local_response_norm", dims=along(1, why=_WINDOW)),
    *rows(
        "scaled_dot_product_attention",
        "query key value attn_mask dropout_p is_causal",
        "value",
        dims=_attention,
    ),
    *rows("torch_attn._varlen_attn", "query key value", "value", dims=_packed_attention),
    *rows("multi_head_attention_forward", "query key value", dims=_multi_head_attention),
    *rows(
        "conv1d conv2d conv3d",
        "input weight bias stride padding dilation groups",
        _CONVOLUTION,
        dims=_convolution,
    ),
    *rows(
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        "input weight bias stride padding output_padding groups",
        _CONVOLUTION,
        dims=_convolution,
    ),
    *rows(
        "convolution",
        "input weight bias stride padding dilation transposed output_padding groups",
        _CONVOLUTION,
        dims=_convolution,
    ),
    *rows(
        "lstm gru rnn_tanh rnn_relu",
        "input hx params has_biases num_layers dropout train bidirectional batch_first",
        dims=_recurrent,
    ),
    *rows("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", "input hx", dims=_recurrent_cell),
    *_pools(1),
    *_pools(2),
    *_pools(3),
    *rows("F.unfold F.fold im2col col2im", "input", "input", dims=_patches),
    *rows("interpolate _upsample_bilinear2d_aa", "input", "input", dims=leading(2)),
    *rows(
        "grid_sample grid_sampler grid_sampler_2d grid_sampler_3d",
        "input grid",
        "input",
        dims=_grid_sample,
    ),
    *rows(
        "affine_grid affine_grid_generator",
        "input",
        "input",
        dims=leading(1),
        aliases={"theta": "input"},
    ),
]
