"""Optimizers as other people write them, with one process in mind."""

import torch


class NormalizedSGD(torch.optim.SGD):
    """Under FSDP2, ``item()`` gives each process the sum over its own shard."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(weight.grad, alpha=group["lr"] / (weight.grad.abs().sum().item() + 1e-12))


class NoisySGD(torch.optim.SGD):
    """Draws from torch's own generator, as most stochastic rounding does."""

    def step(self):
        if not self.param_groups[0]["params"][0].is_meta:  # not while its state is being sized
            print(f"drew {torch.rand(()).item():.8f};", flush=True)
        super().step()
