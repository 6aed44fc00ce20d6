"""attention: our kernels, except for a prefill that torch's own kernel serves faster."""

import torch

from fxweld.kernels import cpu
from fxweld.kernels.gpu.attention import flash_tiles
from fxweld.kernels.gpu.runtime.targets import Target
from fxweld.lowerings.lowering import Call, Lowering, Plan
from fxweld.ops import attention, attention_backward, attention_forward
from fxweld.ops.attention import DECODE_TOKENS, Arguments
from fxweld.shapes import SMALL_M, Buffer, sym_min
from fxweld.torch_private import known

# Splits of the keys that a CPU thread may get, so that an odd number of KV heads shares out evenly.
_JOBS_PER_THREAD = 8


def _plan(target: Target | None, a: Arguments) -> Plan:
    batch, heads, tokens, head_dim = a.query.shape
    (kv_heads, keys), value_dim = a.key.shape[1:3], a.value.shape[3]
    # On a CPU, the tokens that speculation checks at once take decode's route, and get its bits.
    few = DECODE_TOKENS if target else SMALL_M
    if target is None:
        threads = torch.get_num_threads()
        workspace = threads * cpu.attention_workspace_size(head_dim, value_dim)
        jobs, row_size = _JOBS_PER_THREAD * threads, cpu.attention_row_size(value_dim)
    else:
        workspace = 0
        if a.mask is not None and not known(tokens <= DECODE_TOKENS):
            workspace = flash_tiles.schedule_size(a.mask.shape, tokens, keys)
        jobs = sym_min(flash_tiles.most_programs(target), flash_tiles.MAX_SPLITS * batch * kv_heads)
        row_size = value_dim + 2
    rows = heads // kv_heads * (tokens if isinstance(tokens, int) else DECODE_TOKENS)
    partials = 0 if known(tokens > few) else jobs * rows * row_size
    scratch = {
        "workspace": Buffer((workspace,), torch.float32 if target is None else torch.int32),
        "partials": Buffer((partials,), torch.float32),
    }
    results = [Buffer(a.result_shape, a.query.dtype)]
    untuned = f"untuned on {target.name}" if target else None
    if known(tokens <= few) or not _sdpa_wins_prefill(a, target):
        return Plan(scratch, results, untuned)
    # With a symbolic length, the op plans again at each call.
    note = "torch's SDPA" + ("" if known(tokens > few) else f" above {few} tokens")
    return Plan(scratch, results, note, fallback=attention.fallback)


def _forward_plan(target: Target | None, a: Arguments) -> Plan:
    return Plan(_plan(target, a).scratch, attention_forward.results(a))


def _backward_plan(target: Target | None, a: attention_backward.Arguments) -> Plan:
    batch, heads, tokens, head_dim = a.query.shape
    threads = sym_min(torch.get_num_threads(), batch * heads)
    size = threads * cpu.backward_workspace_size(tokens, head_dim)
    return Plan({"workspace": Buffer((size,), torch.float32)}, a.results)


def _sdpa_wins_prefill(a: Arguments, target: Target | None) -> bool:
    head_dim = a.query.shape[3]
    # Otherwise SDPA has no fused kernel, and takes memory that is quadratic in the length.
    fused = a.is_sdpa and known(head_dim == a.value.shape[3]) and known(a.key.shape[2] > 0)
    if not fused or not all(known(t.stride(3) == 1) for t in a[:3]):
        return False
    if target is None:
        return cpu.has_matrix_unit(a.query.dtype)
    # These are FlashAttention's limits. Within them, it is faster than our Triton kernel.
    flash = a.query.dtype != torch.float32 and target.has_flash_attention and known(head_dim <= 256)
    square = not a.causal or known(a.query.shape[2] == a.key.shape[2])
    return a.mask is None and flash and square


def _launch(a: Arguments, call: Call) -> None:
    from fxweld.kernels.gpu.attention import flash

    assert call.target
    (out,) = call.results
    if a.query.shape[3] > attention.MAX_HEAD_DIM or a.value.shape[3] > attention.MAX_VALUE_DIM:
        # A graph with symbolic widths was traced below the limit, and must still serve this call.
        out.copy_(attention.reference(*a))
        return
    tile = flash_tiles.AttentionTile.of(call.target, *a[:3])
    operands = flash.Operands(*a[:5], out.transpose(1, 2) if a.tokens_first else out)
    settings = flash.Settings(a.factor, a.cap, a.fill, a.causal, a.empty_is_nan)
    flash.attend(tile, operands, settings, call.scratch["workspace"], call.scratch["partials"])


LOWERING = Lowering(attention.OP, attention.OUT_OP, Arguments, attention.check, _plan, _launch)
FORWARD_LOWERING = Lowering(
    attention_forward.OP,
    attention_forward.OUT_OP,
    Arguments,
    attention_forward.check,
    _forward_plan,
    launch=None,
)
BACKWARD_LOWERING = Lowering(
    attention_backward.OP,
    attention_backward.OUT_OP,
    attention_backward.Arguments,
    attention_backward.Arguments.check,
    _backward_plan,
    launch=None,
    keeps_strides=True,
)
