"""The smallest model and dataset for an ordinary Runner config."""

import torch
from mmengine.model import BaseModel


class LineFit(BaseModel):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def forward(self, x, y, mode):
        return {"loss": (self.line(x) - y).square().mean()}


class Points(torch.utils.data.TensorDataset):
    def __init__(self):
        x = torch.linspace(-1, 1, 16)[:, None]
        super().__init__(x, 2 * x)
