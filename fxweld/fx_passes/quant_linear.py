"""A projection by a quantized weight becomes one op, which never makes the dense weight.

    y = linear(x, (codes - zeros) * scales, b)
    y = linear(x, codes.to(x.dtype)) * scales        ->    y = fxweld.quant_linear(x, codes, ...)
    y = linear(x, torchao's weight-only tensor, b)

Layers from `quantize` and `load` call the op themselves, and are only reported.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from fxweld import torch_private
from fxweld.checks import DTYPES
from fxweld.formats.encodings import ENCODINGS
from fxweld.formats.quantized import BY_CHANNEL, GROUPS, group_count
from fxweld.fx_passes import dequantization, projections
from fxweld.fx_passes.projections import Projection, QuantProjection
from fxweld.graph import conditions, editing, effects
from fxweld.graph.addressing import Source, static_shape
from fxweld.graph.calls import is_plain_arithmetic, is_tensor, read, value
from fxweld.graph.conditions import Candidate, Declined, Settings, require
from fxweld.ops.matmul import QUANT_LINEAR
from fxweld.shapes import SMALL_M, row_count
from fxweld.torch_private import known

_BYTE_ENCODINGS = {each.dtype: name for name, each in ENCODINGS.items() if each.bits == 8}


def candidates(module: GraphModule, settings: Settings) -> Iterator[Candidate]:
    for node in list(module.graph.nodes):
        found = projections.find(node, dequantization.reads_codes) or projections.find(node)
        if isinstance(found, QuantProjection):
            yield Candidate(node, functools.partial(lambda op: op, node))
        elif found and type(value(found.weight)).__module__.startswith("torchao."):
            yield Candidate(node, functools.partial(_unwrap_torchao, found))
        elif found and dequantization.reads_codes(found.weight):
            yield Candidate(node, functools.partial(_rewrite, found))


def _rewrite(projection: Projection) -> Node:
    projection.prove()
    out = value(projection.result)
    reader = dequantization.Reader(out.dtype)
    term = reader.term(projection.weight)
    if projection.transposed:
        term = term.moved(lambda source: source.permuted((1, 0)))
    nodes, codes = list(projection.nodes), term.codes
    if term.scales is None and (scaling := _scaling_after(projection)):
        nodes.append(scaling[0])
        table = Source.of(scaling[1])
        term = term._replace(
            scales=table.reshaped((math.prod(table.shape), 1)).broadcast(codes.shape)
        )

    stored = value(codes.stored)
    encoding = "uint4" if codes.nibble is not None else _BYTE_ENCODINGS.get(stored.dtype)
    if encoding is None:
        raise Declined(f"its codes are {stored.dtype}, and not int8, uint8, E4M3 or nibbles")
    count = stored.numel() * (2 * stored.dtype.itemsize if encoding == "uint4" else 1)
    require(
        codes.digits == ((count, 1),) and not codes.nibble and stored.is_contiguous(),
        "its codes are not stored row by row, as [N, K]",
    )
    require(encoding != "uint4" or codes.shape[1] % 2 == 0, "its rows end within a byte")
    group = _group_of(term)
    zeros = _zeros_of(term, encoding)
    tables = [part.stored for part in (zeros, term.scales) if isinstance(part, Source)]
    if isinstance(term.scales, Source):
        dtype = value(term.scales.stored).dtype
        require(dtype in DTYPES, f"its scales are {dtype}")
    leaves = [codes.stored, *tables]
    conditions.require_plain(leaves)
    require(
        all(value(leaf).device == out.device for leaf in leaves), "its operands' devices differ"
    )
    require(
        not (value(nodes[-1]).requires_grad and any(value(leaf).requires_grad for leaf in leaves)),
        "its scales need gradients",
    )
    require(
        not effects.are_reshaped((*leaves, *reader.nodes)),
        "one of its tensors is reshaped in place",
    )
    conditions.require_no_writes(reader.nodes | set(nodes))

    shape = codes.shape[0], group_count(codes.shape[1], group)
    with codes.stored.graph.inserting_before(nodes[-1]):
        rows = codes.stored
        if stored.dtype.itemsize > 1:
            rows = editing.add_call("view", editing.add_call("flatten", rows), torch.uint8)
        rows = editing.add_call("view", rows, (shape[0], -1))
        scales = _add_table(1.0 if term.scales is None else term.scales, rows, shape, torch.float32)
        points = (
            None if zeros is None else _add_table(zeros, rows, shape, ENCODINGS[encoding].dtype)
        )
        args = _add_arguments(projection, rows, scales, points, None, encoding, group)
    fused = editing.replace(nodes, QUANT_LINEAR.op, args)
    editing.prune(reader.nodes)
    return fused


def _add_arguments(projection: Projection, *weight: object) -> tuple[object, ...]:
    bias = editing.cast(projection.bias, value(projection.result).dtype)
    return projection.add_x(), *weight, bias, None


def _may_overflow(result: torch.Tensor) -> bool:
    """Whether the op may round code * scale to fp16. Only the CPU's small-M kernels never do."""
    is_small = result.is_cpu and known(row_count(result) <= SMALL_M)
    return result.dtype == torch.float16 and (result.requires_grad or not is_small)


def _scaling_after(projection: Projection) -> tuple[Node, Node] | None:
    """The multiplication of the result by a scale for each channel, and those scales."""
    result = projection.result
    if projection.bias is not None or len(result.users) != 1 or _may_overflow(value(result)):
        return None
    (user,) = result.users
    call = read(user)
    scales = call.other if call.input is result else call.input
    if call.name != "mul" or call.in_place or not is_plain_arithmetic(call):
        return None
    if scales is result or not is_tensor(scales) or value(user).dtype != value(result).dtype:
        return None
    table = value(scales)
    fits = all(isinstance(size, int) for size in table.shape) and set(table.shape[:-1]) <= {1}
    plain = table.dtype in DTYPES and table.device == value(result).device
    same = conditions.same_shape(value(user).shape, value(result).shape)
    return (user, scales) if fits and plain and same else None


def _group_of(term: dequantization.Term) -> int:
    groups = set()
    for table in (term.zeros, term.scales):
        if isinstance(table, Source):
            rows, columns = table.axes()
            repeats = columns[-1][0] if columns and columns[-1][1] == 0 else 1
            require(
                len(rows) <= 1 and len(columns) <= 1 + (repeats > 1),
                "its scales do not lie by channel or by groups of columns",
            )
            groups.add(BY_CHANNEL if repeats == table.shape[1] else repeats)
    groups.discard(BY_CHANNEL)
    require(len(groups) <= 1, "its scales and its zero points have different groups")
    group = min(groups, default=BY_CHANNEL)
    require(group in (BY_CHANNEL, *GROUPS), f"its groups are of {group}, and not of 32, 64 or 128")
    return group


def _zeros_of(term: dequantization.Term, encoding: str) -> Source | int | None:
    """Returns the zero points, or None where the op's default is right."""
    zeros, dtype, default = term.zeros or 0, ENCODINGS[encoding].dtype, ENCODINGS[encoding].zero
    if zeros == (default or 0):
        return None
    require(default is not None, f"its {encoding} codes have a zero point")
    if isinstance(zeros, Source):
        found = value(zeros.stored).dtype
        require(found == dtype, f"its zero points are {found}, and its codes {dtype}")
        return zeros
    bounds = torch.iinfo(dtype)
    require(zeros in range(bounds.min, bounds.max + 1), f"its zero point, {zeros}, is not a code")
    return int(zeros)


def _add_table(
    table: Source | float, like: Node, shape: tuple[int, int], dtype: torch.dtype
) -> Node:
    """Adds an [N, groups] table, from a number or from a Source that `_group_of` accepted."""
    if not isinstance(table, Source):
        return editing.add_call("new_full", like, shape, table, dtype=dtype)
    strides = [axis[0][1] if axis else 0 for axis in table.axes()]
    sizes = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    if 0 < strides[0] < strides[1]:
        node = editing.add_call("t", editing.add_call("reshape", table.stored, sizes[::-1]))
    else:
        node = editing.add_call("reshape", table.stored, sizes)
    return editing.add_call("contiguous", editing.add_call("expand", node, shape))


def _unwrap_torchao(projection: Projection) -> Node:
    weight = value(projection.weight)
    kind = type(weight).__name__
    require(kind in ("Int8Tensor", "Float8Tensor"), f"it uses the tensor subclass {kind}")
    require(weight.act_quant_kwargs is None, "torchao rounds its activations")
    require(getattr(weight, "act_pre_scale", None) is None, "torchao scales its activations")
    projection.prove(plain_weight=False)
    encoding = _BYTE_ENCODINGS.get(weight.qdata.dtype)
    require(encoding in ("int8", "fp8"), f"its codes are {weight.qdata.dtype}")
    require(
        not projection.transposed and weight.qdata.is_contiguous(),
        "its codes are not stored row by row, as [N, K]",
    )
    require(not weight.requires_grad, "its scales need gradients")
    require(value(projection.x).dtype == value(projection.result).dtype, "autocast casts its input")
    require(weight.scale.dtype in DTYPES, f"its scales are {weight.scale.dtype}")
    n, k = static_shape(projection.weight)
    rows, columns = weight.block_size
    group = BY_CHANNEL if columns >= k else columns
    require(
        group in (BY_CHANNEL, *GROUPS) and rows in (1, n),
        f"its scales cover blocks of {rows} x {columns}",
    )
    sizes = n // rows, group_count(k, group)

    def add_inner(name: str) -> Node:
        node = projection.weight.graph.call_function(getattr, (projection.weight, name))
        node.meta["example_value"] = getattr(weight, name)
        return node

    def add_table(name: str) -> Node:
        table = editing.add_call("reshape", add_inner(name), sizes)
        return editing.add_call("contiguous", editing.add_call("expand", table, n, -1))

    # torchao applies zero points only to groups.
    has_zeros = group and getattr(weight, "zero_point", None) is not None
    require(not has_zeros or weight.zero_point.dtype == torch.int8, "its zero points are not int8")
    require(torch_private.is_plain(weight.qdata), "its codes are a tensor subclass")
    with projection.weight.graph.inserting_before(projection.result):
        tables = add_table("scale"), add_table("zero_point") if has_zeros else None
        args = _add_arguments(projection, add_inner("qdata"), *tables, None, encoding, group)
    return editing.replace(projection.nodes, QUANT_LINEAR.op, args)
