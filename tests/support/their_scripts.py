"""Outlines of Sana's and PixArt's train.py, with their order of calls and the lines that the manual edits."""

import copy
import types

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from came_pytorch import CAME
from mmengine import ConfigDict
from torch import nn

import mmopt_plugin
from support.manual import example, patched

ACCUMULATION, WIDTH = 2, 64
SANA = """
from accelerate import Accelerator, InitProcessGroupKwargs, skip_first_batches
from diffusion.utils.optimizer import auto_scale_lr, build_optimizer
def train():
    model_instance.to(accelerator.device)
    for global_step, batch in batches:
        with accelerator.accumulate(model):
            optimizer.zero_grad()
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                grad_norm = accelerator.clip_grad_norm_(model.parameters(), config.train.gradient_clip)
                ema_update(model_ema, model)
                observe(model, optimizer, accelerator.gather(grad_norm))
            optimizer.step()
            lr_scheduler.step()
        if config.save_model_steps and global_step % config.save_model_steps == 0:
            # DDP mode
            if accelerator.is_main_process:
                save()
    if epoch % config.save_model_epochs == 0 or epoch == config.num_epochs:
        # DDP mode
        if accelerator.is_main_process:
            save()
def save():
    save_checkpoint(*map(accelerator.unwrap_model, (model, model_ema)), optimizer, lr_scheduler)
init_handler = InitProcessGroupKwargs()
accelerator = Accelerator(
    cpu=True,
    mixed_precision="bf16",
    gradient_accumulation_steps=ACCUMULATION,
    kwargs_handlers=[init_handler],
)
model_ema = deepcopy(model)
model_instance = deepcopy(model_ema)
optimizer = build_optimizer(model, config.train.optimizer)
lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
load_checkpoint(model, model_ema, optimizer, lr_scheduler)
model = accelerator.prepare(model)
model_ema = accelerator.prepare(model_ema)
optimizer, lr_scheduler = accelerator.prepare(optimizer, lr_scheduler)
train()
"""
PIXART = (
    SANA.replace(", skip_first_batches", "")
    .replace("auto_scale_lr, build_optimizer", "build_optimizer, auto_scale_lr")
    .replace("[init_handler],", "[init_handler]")
    .replace("config.train.", "config.")
    .replace("optimizer, lr_scheduler = ", "optimizer, train_dataloader, lr_scheduler = ")
    .replace("prepare(optimizer, ", "prepare(optimizer, train_dataloader, ")
    .replace("model_ema = accelerator.prepare(model_ema)", "")
    .replace("ema_update(model_ema, model)", "")
)
SAVING = """
def save_checkpoint(model, model_ema, optimizer, lr_scheduler):
    state_dict = dict(model=model.state_dict(), ema=model_ema.state_dict())
    state_dict["scheduler"] = lr_scheduler.state_dict()
    state_dict["optimizer"] = optimizer.state_dict()
    torch.save(state_dict, file_path)
"""


class Network(nn.Module):
    def __init__(self, width=WIDTH, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.x_embedder = nn.Linear(8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))
            for _ in range(depth)
        )
        self.final_layer = nn.Linear(width, 8)

    def __call__(self, batch):  # as Sana's does, which skips the module's hooks
        return self.forward(batch)

    def forward(self, batch):
        hidden = self.x_embedder(batch.to(self.x_embedder.weight.dtype))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return (self.final_layer(hidden).float() - batch.roll(1, 1).sin()).square().mean()


def batch_of(update):
    """All samples of one update, whichever process and micro-batch takes them."""
    return torch.randn(256, 8, generator=torch.Generator().manual_seed(update))


def save_a_run_of_theirs(file):
    model = Network()
    optimizer = CAME([dict(params=[param]) for param in model.parameters()], lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    for update in range(-40, 0):
        optimizer.zero_grad()
        model(batch_of(1000 + update)).backward()
        optimizer.step()
        scheduler.step()
    weights = model.state_dict()
    torch.save(
        dict(model=weights, ema=weights, optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()),
        file,
    )


def ema_update(average, model):
    weights = dict(model.named_parameters())
    for name, weight in average.named_parameters():
        weight.data.mul_(0.5).add_(0.5 * weights[name].data)


def _bytes_of(tensors):
    with torch.no_grad():
        parts = [getattr(each, "to_local", each.detach)() for each in tensors if torch.is_tensor(each)]
    return sum(
        {part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}.values()
    )


def run(diff, optimizer_cfg, resume_from, file_path, updates, size=(WIDTH, 3)):
    """Runs an edited script. Returns each update's gradient norm, and the last one's bytes per parameter."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    parts = (part for update in updates for part in batch_of(update).chunk(ranks)[rank].chunk(ACCUMULATION))
    seen = types.SimpleNamespace(norms=[], bytes=0)

    def observe(model, optimizer, norms):
        weights = list(model.parameters())
        states = [value for state in optimizer.state.values() for value in state.values()]
        seen.norms.append(float(norms.float().mean()))
        seen.bytes = _bytes_of([*weights, *states, *(w.grad for w in weights)]) / sum(
            map(torch.numel, weights)
        )

    def load_checkpoint(*parts):
        saved = torch.load(resume_from, weights_only=True) if resume_from else {}
        for part, key in zip(
            parts, ("model", "ema", "optimizer", "scheduler") if saved else (), strict=False
        ):
            part.load_state_dict(saved[key])

    recipe = dict(optimizer=optimizer_cfg, gradient_clip=1e9)
    config = ConfigDict(recipe, train=recipe, save_model_steps=0, save_model_epochs=1)
    names = dict(
        torch=torch, deepcopy=copy.deepcopy, ACCUMULATION=ACCUMULATION, epoch=1, train_dataloader=None
    )
    names.update(config=config, model=Network(*size), batches=enumerate(parts), file_path=file_path)
    names.update(ema_update=ema_update, observe=observe, load_checkpoint=load_checkpoint)
    names.update(build_optimizer=mmopt_plugin.build_optimizer)
    script = patched(SANA if diff.startswith("sana") else PIXART, example(diff))
    try:
        exec(patched(SAVING, example("fsdp2-save")) if diff.endswith("fsdp2") else SAVING, names)
        exec(script.replace("from diffusion.", "# "), names)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    if ranks > 1:
        dist.barrier()
    return seen.norms, seen.bytes
