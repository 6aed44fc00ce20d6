"""Writes random programs around each pattern, with near misses, as Python source."""

import random

import torch
import torch.nn.functional as F

WIDTH, HEADS, HEAD_DIM, SLOTS = 16, 2, 8, 48


class Program:
    """A chain of blocks, each of which takes and gives [batch, tokens, WIDTH]."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16])
        self.autocast = self.dtype == torch.float32 and rng.random() < 0.1
        self.trains, self.dynamic = rng.random() < 0.25, rng.random() < 0.04
        self.inner = "aot_eager" if rng.random() < 0.1 else "eager"
        self.trouble = rng.choice([0, 0.02, 0.05, 0.12])
        self.batch, self.tokens = rng.choice([(1, 1), (2, 1), (1, 3), (2, 2), (2, 8), (3, 11)])
        self.runs_eagerly = False
        self.probing = rng.choice([0, 0.3, 1])
        self.inputs, self.lines, self.outputs, self.names = {}, [], [], []
        hidden = self.tensor(self.batch, self.tokens, WIDTH)
        # torch traces a grouped matmul in bf16 alone.
        blocks = *_BLOCKS, *[experts, routed] * (self.dtype == torch.bfloat16)
        for block in rng.choices(blocks, k=rng.choice([1, 1, 1, 2])):
            hidden = block(self, hidden)
        self.runs_eagerly |= rng.random() < 0.4
        self.outputs.insert(0, loss(self, hidden) if rng.random() < 0.1 else hidden)

    @property
    def source(self):
        lines = [*self.lines, f"return {', '.join(self.outputs)},"]
        return f"def function({', '.join(self.inputs)}):\n" + "".join(f"    {x}\n" for x in lines)

    def function(self):
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.source, scope)
        return scope["function"]

    def rarely(self):
        return self.rng.random() < self.trouble

    def either(self, *spellings):
        return self.rng.choice(spellings)

    def nearly(self, right, *wrong):
        return self.rng.choice(wrong) if self.rng.random() < 1.5 * self.trouble else right

    def given(self, values):
        self.inputs[name := f"i{len(self.inputs)}"] = values
        return name

    def tensor(self, *shape, scale=1.0):
        if self.rng.random() < self.trouble / 3:
            axis = self.rng.randrange(len(shape))
            shape = *shape[:axis], 1, *shape[axis + 1 :]
        dtype = self.nearly(self.dtype, self.dtype, self.dtype, torch.float32, torch.bfloat16)
        values = (scale * torch.randn(shape)).to(dtype)
        layouts = [
            lambda: values.transpose(0, -1).contiguous().transpose(0, -1),
            lambda: F.pad(values, (3, 2))[..., 3:-2],
            lambda: values.repeat_interleave(2, -1)[..., ::2],
            lambda: values[:1].expand(shape),
        ]
        values = self.rng.choice(layouts)() if self.rng.random() < 2 * self.trouble else values
        name = self.given(values.requires_grad_(self.trains and self.rng.random() < 0.7))
        self.names.append(name)
        return name

    def weight(self, features, in_features):
        return self.tensor(features, in_features, scale=in_features**-0.5)

    def let(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self.names.append(name)
        if not self.rarely():
            return name
        other = self.either(name, self.rng.choice(self.names))
        kind = self.either("returned", "read", "written", "written", "wrapped", "wrapped")
        if kind == "returned":
            self.outputs.append(self.either(other, f"{other}[..., :1]"))
        elif kind == "read":
            self.outputs.append(self.let(f"{other} * 3"))
        elif kind == "written":
            writes = (
                ".add_(1)",
                "[..., 0] = 0.5",
                ".transpose(0, -1).mul_(-2)",
                " *= 0.5",
                ".relu_()",
            )
            self.lines.append(other + self.either(*writes, ".unsqueeze_(0).squeeze_(0)"))
        else:
            steps = ".clone()", ".contiguous()", ".detach()", ".flip(-1)", "[...]", ".float()"
            return self.let(name + self.either(*steps, ".mT.contiguous().mT", ".roll(1, 0)"))
        return name

    def sometimes_result(self, name):
        """May give a result a second reader, which stops a later pass from fusing it."""
        return self.result(name) if self.rng.random() < 0.15 else name

    def result(self, name):
        """Gives the result of a match two readers, each a view or a copy, and writes to one."""
        if self.rng.random() >= self.probing:
            return name
        steps = *[".contiguous()", ".reshape(-1)"] * 3, ".clone()", ".unsqueeze(0)", "[...]"
        readers = [self.let(name + self.either(*steps)) for _ in range(2)]
        self.outputs += readers
        self.lines.append(self.either(*readers) + self.either(".add_(1)", " *= -0.5"))
        # Where only copies read it, a pass may choose its layout.
        return name if self.rng.random() < 0.5 else self.let(f"{name}.contiguous()")


def project(p, x, features=WIDTH, in_features=WIDTH):
    w, b = p.weight(features, in_features), p.rng.random() < 0.3 and p.tensor(features)
    if p.rng.random() < 0.6:
        return p.sometimes_result(p.let(f"F.linear({x}, {w}, {b or None})"))
    product = p.either(f"{x} @ {w}.T", f"torch.einsum('...k,nk->...n', {x}, {w})")
    if p.rng.random() < 0.3:
        product = f"torch.mm({x}.reshape(-1, {in_features}), {w}.t()).view(*{x}.shape[:-1], -1)"
    return p.let(f"{p.let(product)} + {b}") if b else p.let(product)


def norm(p, x, width=WIDTH):
    if p.rng.random() < 0.3:
        return x
    w = p.tensor(width)
    if p.rng.random() < 0.3:
        calls = f"F.rms_norm({x}, ({width},), {w}, 0.01)", f"F.layer_norm({x}, ({width},), {w})"
        return p.let(p.either(*calls))
    v = p.let(f"{x}.to(torch.promote_types({x}.dtype, torch.float32))")
    if p.rng.random() < 0.2:
        v = p.let(f"{v} - {p.let(f'{v}.mean({p.nearly(-1, 0)}, keepdim=True)')}")
    square = p.let(p.nearly(p.either(f"{v}.pow(2)", f"{v} * {v}"), f"{v}.abs()", f"{x}.square()"))
    mean = p.let(f"{square}.{p.nearly('mean', 'sum')}({p.nearly(-1, 1, (1, 2))}, keepdim=True)")
    unit = p.let(f"{v} {p.nearly('*', '/')} {p.let(f'torch.rsqrt({mean} + 0.01)')}")
    return p.let(p.either(f"{w} * {unit}.to({x}.dtype)", f"({unit} * (1 + {w})).type_as({x})"))


def epilogue(p, y, x):
    y = p.sometimes_result(y)
    for step in p.rng.choices(["{} * 0.5", "{} / 3", "torch.tanh({})"], k=p.either(0, 0, 1, 3)):
        y = p.let(p.nearly(step, "1 - {}", "{}.mul_(2)", "F.dropout({}, 0.5, False)").format(y))
    right = p.either(f"{x} + {y}", f"{y} + {x}", y)
    wrong = f"{y} - {x}", f"{x}.add_({y})", f"{y}.add_({x})", f"{y}.add({x}, alpha=2)"
    return p.result(p.let(p.nearly(right, *wrong, f"{y} + {x}[:, :1]")))


def gating(p, gate, up):
    spellings = "F.silu({0})", "{0} * {0}.sigmoid()", "F.gelu({0})", "F.silu({0}.clamp(max=0.5))"
    wrong = "F.relu({0})", "{0} * " + up + ".sigmoid()", "F.silu({0}, inplace=True)"
    activated = p.let(p.nearly(p.either(*spellings), *wrong, "{0}.softmax(-1)").format(gate))
    return p.let(p.nearly(p.either(f"{activated} * {up}", f"({up} + 1) * {activated}"), activated))


def projection(p, x):
    return epilogue(p, project(p, norm(p, x)), x)


def mlp(p, x):
    normed = norm(p, x)
    if p.rng.random() < 0.6:
        gate, up = project(p, normed, 24), project(p, p.nearly(normed, x), 24)
    else:
        both = project(p, normed, 48)
        halves = p.either((":24", "24:"), ("24:", ":24"), ("::2", "1::2"))
        halves = p.nearly(halves, (":24", "12:36"), ("::2", "24:"), (":24", ":24"))
        gate, up = (p.let(f"{both}[..., {half}]") for half in halves)
    return epilogue(p, project(p, gating(p, gate, up), in_features=24), x)


def rotate(p, x, cos, sin, width, interleaved):
    part = x if width == HEAD_DIM else p.let(f"{x}[..., :{width}]")
    halves = ("1::2", "::2") if interleaved else (f"{width // 2}:", f":{width // 2}")
    second, first = (p.let(f"{part}[..., {each}]") for each in p.nearly(halves, halves[::-1]))
    pair = p.nearly(f"(-{second}, {first})", f"({second}, -{first})", f"(-{second}, {second})")
    joined = f"torch.stack({pair}, {p.nearly(-1, -2)}).flatten(-2)"
    swapped = p.let(joined if interleaved else f"torch.cat({pair}, -1)")
    rotated = p.let(f"{p.let(f'{part} * {cos}')} {p.nearly('+', '-')} {swapped} * {sin}")
    rest = p.nearly(f"{width}:", f":{HEAD_DIM - width}")
    whole = rotated if part is x else p.let(f"torch.cat(({rotated}, {x}[..., {rest}]), -1)")
    return p.sometimes_result(whole)


def cached(p, key, value, heads):
    keys, values = (p.tensor(p.batch, heads, SLOTS, HEAD_DIM) for _ in range(2))
    length = p.given(torch.tensor(p.rng.randrange(20)))
    for name in (keys, values):
        p.inputs[name].requires_grad_(False)
    p.lines.append(f"slots = torch.arange({key}.shape[2]) + {length}")
    p.lines.append(f"{length}.add_({p.nearly(f'{key}.shape[2]', 1)})")
    p.let(f"{keys}.index_copy_(2, {p.nearly('slots', 'slots + 1')}, {key})")
    p.let(f"{p.nearly(values, keys)}.index_copy_(2, slots, {p.nearly(value, key)})")
    return keys, values


def attention(p, x):
    normed, kv_heads = norm(p, x), p.either(1, HEADS)
    q, k, v = (
        p.let(
            f"{project(p, normed, n * HEAD_DIM)}.unflatten(-1, ({n}, {HEAD_DIM})).transpose(1, 2)"
        )
        for n in (HEADS, kv_heads, kv_heads)
    )
    keys = p.tokens
    if p.rng.random() < 0.6:
        q, k = (norm(p, q, HEAD_DIM), norm(p, k, HEAD_DIM)) if p.rng.random() < 0.3 else (q, k)
        width, interleaved = p.either(HEAD_DIM, HEAD_DIM, 4), p.either(False, True)
        tables = [p.tensor(p.batch, 1, p.tokens, width, scale=0.7) for _ in range(2)]
        q, k = (rotate(p, each, *tables, width, interleaved) for each in (q, k))
        if p.rng.random() < 0.5:
            (k, v), keys = cached(p, k, v, kv_heads), SLOTS
    if kv_heads < HEADS:
        k, v = (p.let(f"{each}.repeat_interleave({HEADS}, 1)") for each in (k, v))
    visible = torch.rand(p.batch, 1, p.tokens, keys) < 0.7
    mask = p.either(None, p.given(visible.index_fill(3, torch.tensor(0), True)))
    if p.rng.random() < 0.5:
        causal, scale = not mask and p.either(False, True), p.either(None, 0.2)
        call = f"{q}, {k}, {v}, {mask}, is_causal={causal}, scale={scale}"
        mixed = p.let(f"F.scaled_dot_product_attention({call})")
    else:
        scores = p.let(f"{p.let(f'{q} @ {k}.transpose(-1, -2)')} {p.either('* 0.3', '/ 4')}")
        scores = p.let(f"2 * torch.tanh({scores} / 2)") if p.rng.random() < 0.2 else scores
        if mask:
            scores = p.let(f"{scores}.masked_fill(~{mask}, {p.nearly('-torch.inf', -3)})")
        mixed = p.let(f"{p.let(f'{scores}.softmax({p.nearly(-1, 1, 0)})')} @ {v}")
    heads = p.result(p.let(f"{p.sometimes_result(mixed)}.transpose(1, 2)"))
    return epilogue(p, project(p, p.let(f"{heads}.flatten(2)")), x)


def quantized(p, x):
    codes = p.given(torch.randint(-128, 128, (WIDTH, WIDTH), dtype=torch.int8))
    wide, scales = p.let(f"{codes}.to({x}.dtype)"), p.tensor(WIDTH, 1, scale=0.003)
    normed = norm(p, x)
    if p.rng.random() < 0.5:
        weight = p.let(f"{p.nearly(wide, f'({wide} - 3)')} * {p.nearly(scales, f'{scales}.T')}")
        return epilogue(p, p.let(f"F.linear({normed}, {p.nearly(weight, f'{weight}.T')})"), x)
    return epilogue(p, p.let(f"{p.let(f'F.linear({normed}, {wide})')} * {scales}[:, 0]"), x)


def experts(p, x):
    rows = p.batch * p.tokens
    ends = [*sorted(p.rng.randint(0, rows) for _ in range(2)), rows]
    offsets, other = (p.given(torch.tensor(e, dtype=torch.int32)) for e in (ends, [0, 0, rows]))
    first, second = p.tensor(3, 16, WIDTH, scale=0.25), p.tensor(3, WIDTH, 8, scale=0.3)
    both = p.let(f"F.grouped_mm({x}.reshape(-1, {WIDTH}), {first}.mT, offs={offsets})")
    gate, up = (p.let(f"{both}.chunk(2, -1)[{i}]") for i in p.nearly((0, 1), (1, 0), (0, 0)))
    hidden = gating(p, gate, up)
    out = p.let(f"F.grouped_mm({hidden}, {second}.mT, offs={p.nearly(offsets, other)})")
    return p.let(f"{p.result(out)}.view({x}.shape)")


def routed(p, x):
    rows = p.let(f"{x}.reshape(-1, {WIDTH})")
    # No rounding may change the choice of experts.
    logits = p.given(torch.rand(p.batch * p.tokens, 3).argsort().to(p.dtype))
    shares = p.let(f"{logits}.float().softmax({p.nearly(-1, 0)})")
    p.lines.append(f"weights, ids = {shares}.topk(2)")
    weights = p.either("weights", p.let(f"weights / weights.sum({p.nearly(-1, 0)}, keepdim=True)"))
    p.lines.append(
        f"ids, order = ids.reshape(-1).sort(stable=True, descending={p.nearly(False, True)})"
    )
    chosen = p.let(f"{rows}[order // {p.nearly(2, 3)}]")
    offsets = "ids.float().histc(3, 0, 2).cumsum(0, dtype=torch.int32)"
    y = p.let(f"F.grouped_mm({chosen}, {p.tensor(3, WIDTH, WIDTH, scale=0.25)}.mT, offs={offsets})")
    y = p.either(y, p.let(f"{y} + {p.tensor(3, WIDTH)}[{p.nearly('ids', 'order % 3')}]"))
    y = p.let(f"torch.empty_like({y}).index_copy_(0, order, {y})")
    y = p.let(f"{y}.view(-1, 2, {WIDTH}) * {weights}[..., None]")
    return p.let(f"{p.result(p.let(f'{y}.sum(1).to({x}.dtype)'))}.view({x}.shape)")


def plain_mlp(p, x):
    y = project(p, norm(p, x))
    steps = "F.gelu({})", "{}.relu().square()", "{}.clamp(-1, 0.5)", "{} * " + x, "{}.tanh_()"
    steps += "{0}[..., :1].sigmoid() * {0}", "{}.mul_(" + p.tensor(WIDTH) + ")", "1 - {}"
    for step in p.rng.choices(steps, k=p.either(1, 2, 4)):
        y = p.sometimes_result(p.let(step.format(y)))
    return epilogue(p, project(p, y), x)


def adapted(p, x):
    p.runs_eagerly, total, wide = True, x, p.either("", ".float()")
    weights = [p.let(p.weight(*shape) + wide) for shape in ((WIDTH, 3), (3, WIDTH)) * 4]
    for _ in range(p.either(1, 2, 3, 4)):
        y = project(p, p.nearly(x, total))
        a, b = weights.pop(), weights.pop()
        own = p.let(f"F.dropout({p.let(p.nearly(x, total) + wide)}, 0.1, False)")
        low = p.let(f"F.linear({p.let(f'F.linear({own}, {a})')}, {b})")
        both = p.let(f"{y} + {p.let(low + p.either('', ' * 2', ' / -3', ' * 0'))}")
        total = p.let(f"{total} * {p.result(p.let(f'{both}.to({y}.dtype)'))}.cos()")
    return total


def mamba(p, x):
    shape = p.batch, HEADS, HEAD_DIM
    token, dt = (p.let(f"{p.tensor(*shape)}.unsqueeze({p.nearly(-1, -2)})") for _ in range(2))
    state = p.given(torch.randn(*shape, HEAD_DIM))
    p.names.append(state)
    own = p.either(state, p.let(f"{state}.clone()"))
    rate = p.let(f"{p.tensor(HEADS, scale=0.3)}.to({state}.dtype)[:, None, None]")
    b, c = (p.tensor(p.batch, 1, 1, HEAD_DIM) for _ in range(2))
    b, c = (
        p.let(f"{v}.expand(-1, -1, {HEADS}, -1).reshape(-1, {HEADS}, 1, {HEAD_DIM})")
        for v in (b, c)
    )
    decayed = p.let(f"{own} * torch.exp({p.nearly(dt, token)} * {rate})")
    new = p.let(f"{decayed} {p.nearly('+', '-')} {p.let(f'{dt} * {b}')} * {token}")
    p.let(f"{own}.copy_({p.nearly(new, decayed)})")
    rows = p.let(f"{p.nearly(new, decayed)}.to({x}.dtype).view(-1, {HEAD_DIM}, {HEAD_DIM})")
    y = p.let(f"torch.bmm({p.nearly(rows, rows + '.mT')}, {c}.view(-1, {HEAD_DIM}, 1))")
    y = p.let(f"{x} + {p.result(y)}.view(-1, 1, {WIDTH})")
    p.lines += [f"{state}.copy_({own})"] * (own != state)
    return y


def loss(p, x):
    logits = project(p, x, 37)
    targets = torch.randint(37, (p.batch * p.tokens,))
    targets[1::3] = -100
    logits = p.let(f"3 * torch.tanh({logits} / 3)") if p.rng.random() < 0.3 else logits
    settings = p.nearly(p.either("", "reduction='sum'", "reduction='none'"), "label_smoothing=0.1")
    index = p.either("", "", "[...]", "[:, :, :37, ...]", "[None, ..., :][0]", "[:, 0:, ..., ::1]")
    rows = p.let(f"{p.let(logits + index)}.flatten(0, 1)")
    return p.result(p.let(f"F.cross_entropy({rows}, {p.given(targets)}, {settings})"))


def after_a_projection(p, x):
    y = norm(p, project(p, x))
    if p.rng.random() < 0.5:
        y = p.let(f"{y} * F.{p.nearly('silu', 'relu')}({p.tensor(p.batch, p.tokens, WIDTH)})")
    return epilogue(p, y, x)


def short_convolution(p, x):
    slots, token = p.either(2, 3), p.let(f"{x}[:, :1].transpose(1, 2)")
    state, weight = p.tensor(p.batch, WIDTH, slots), p.tensor(WIDTH, 1, slots + p.either(0, 1))
    newest = p.either(token, p.let(f"{token} * {p.tensor(p.batch, WIDTH, 1)}"))
    window = p.let(f"torch.cat({p.nearly(f'({state}, {newest})', f'({newest}, {state})')}, -1)")
    p.let(f"{state}.copy_({window}[..., {p.nearly('1:', ':-1')}])")
    bias = p.either(None, p.tensor(WIDTH))
    y = p.let(f"F.conv1d({window}, {weight}, {bias}, padding={p.nearly(0, 1)}, groups={WIDTH})")
    y = p.let(f"F.{p.nearly('silu', 'relu')}({p.let(y + p.nearly('[..., -1:]', '[..., :1]'))})")
    y = p.either(y, y, p.let(f"{y} * {token}"))
    return p.let(f"{x} + {p.result(y)}.transpose(1, 2)")


def delta_rule(p, x):
    def wide(name):
        return p.let(f"{name}.to(torch.promote_types({name}.dtype, torch.float32))")

    def unit(v):
        squares = p.let(f"({v} * {v}).sum({p.nearly(-1, 1)}, keepdim=True)")
        return p.let(f"{v} * torch.rsqrt({squares} + {p.nearly(0.01, 0.5)})")

    q, k, v = (wide(p.tensor(p.batch, HEADS, HEAD_DIM)) for _ in range(3))
    q, k = (unit(q), unit(k)) if p.rng.random() < 0.7 else (q, k)
    state = p.given(torch.randn(p.batch, HEADS, HEAD_DIM, HEAD_DIM))
    p.names.append(state)
    g, beta = (wide(p.tensor(p.batch, HEADS)) for _ in range(2))
    rate, bias = (p.tensor(p.nearly(HEADS, 1)) for _ in range(2))
    g = p.either(g, p.let(f"-{wide(rate)}.exp() * F.softplus({g} + {bias}{p.nearly('', ', 2')})"))
    decayed = p.let(f"{state} * {g}.exp()[..., None, None]")
    column = p.let(f"{k}.unsqueeze({p.nearly(-1, -2)})")
    recalled = p.let(f"({p.nearly(decayed, state)} * {column}).sum({p.nearly(-2, -1)})")
    error = p.let(p.nearly(f"{v} - {recalled}", f"{recalled} - {v}"))
    delta = p.let(f"{error} * {beta}{p.either('', '.sigmoid()')}.unsqueeze(-1)")
    new = p.let(f"{decayed} + {p.nearly(column, f'{q}[..., None]')} * {delta}.unsqueeze(-2)")
    y = p.let(f"({p.nearly(new, decayed)} * ({q} / 3).unsqueeze(-1)).sum(-2).to({x}.dtype)")
    p.let(f"{state}.copy_({p.nearly(new, decayed)})")
    return p.let(f"{x} + {p.result(y)}.view(-1, 1, {WIDTH})")


_BLOCKS = (
    *(projection, mlp, attention) * 2,
    *(quantized, after_a_projection, plain_mlp, short_convolution, delta_rule, mamba, adapted),
)
