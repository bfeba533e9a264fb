"""Fits a line with DistributedDataParallel. Each worker sees a different part of the data.

volery run --nodes 2 -- torchrun examples/torchrun/train.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = 100


def main() -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
    dist.init_process_group("nccl" if has_gpu else "gloo")
    rank, workers = dist.get_rank(), dist.get_world_size()
    x = torch.linspace(-1, 1, 1000, device=device)[rank::workers, None]
    line = torch.nn.Linear(1, 1, device=device)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), 3 * x + 2).backward()
        optimizer.step()
    print(f"worker {rank} of {workers}: y = {line.weight.item():.3f} x + {line.bias.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
