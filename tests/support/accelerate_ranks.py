"""What each rank does in the test of a schedule under accelerate."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from mmopt_plugin import build_lr_scheduler


def lrs_with_split_batches():
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    loader = accelerator.prepare(DataLoader(range(4), batch_size=2))
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = build_lr_scheduler(dict(lr_schedule="cosine", num_epochs=1), optimizer, loader)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    lrs = []
    for _ in loader:
        optimizer.step()
        scheduler.step()
        lrs += scheduler.get_last_lr()
    return lrs
