"""Pickles in tests/data name this class, so it stays where it is."""

import torch


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(160, 32) for _ in range(2))
        self.down_proj, self.act_fn = torch.nn.Linear(32, 160), torch.nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
