"""Train with DDP and FSDP2, then decode with tensor parallelism, on CPUs or GPUs.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import fxweld

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")  # on ROCm, "nccl" is RCCL
ranks, rank = dist.get_world_size(), dist.get_rank()
mesh = init_device_mesh(device.type, (ranks,))

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=32 * ranks,
    intermediate_size=96 * ranks,
    num_hidden_layers=1,
    num_attention_heads=2 * ranks,
)
original = LlamaForCausalLM(config).to(device)
text = torch.randint(256, (2 * ranks, 8), device=device)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
    return loss.detach()


def report(name, backend):
    fused = sum(each.count("gated_mlp") for each in backend.reports)
    assert fused
    if rank == 0:
        print(f"{name}: as on one device, with {fused} fused MLPs in {len(backend.reports)} graphs")
    torch.compiler.reset()


expected = train(copy.deepcopy(original), text)
for name in ("DDP", "FSDP2"):
    model, backend = copy.deepcopy(original), fxweld.Backend()
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.compile(backend=backend)
    else:
        for layer in model.model.layers:
            layer.compile(backend=backend)
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    loss = train(model, text.chunk(ranks)[rank])
    dist.all_reduce(loss)
    torch.testing.assert_close(loss / ranks, expected)
    report(name, backend)

model, backend = copy.deepcopy(original).eval(), fxweld.Backend(strict=True)
plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
for layer in model.model.layers:
    parallelize_module(layer, mesh, plan)
model.compile(backend=backend, dynamic=True)
settings = {"min_new_tokens": 4, "max_new_tokens": 4}
assert torch.equal(model.generate(text[:1], **settings), original.generate(text[:1], **settings))
report("Tensor parallelism", backend)
dist.destroy_process_group()
