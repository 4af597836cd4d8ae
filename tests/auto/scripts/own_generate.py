"""Samples from a model with a `generate` of its own, as nanoGPT's is, now and then while it trains."""

import sys
import time

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8, 8)

    def forward(self, text):
        time.spend(100 if self.training else 100 * text.shape[1])
        return self.table(text)

    @torch.no_grad()
    def generate(self, text, count):
        new = text
        for _ in range(count):
            new = self(new if "cached" in sys.argv else text)[:, -1:].argmax(-1)
            text = torch.cat([text, new], dim=1)
        return text


model, prompts = Model(), torch.ones(2, 3, dtype=torch.long)
optimizer = torch.optim.SGD(model.parameters())
for step in range(12):
    model.train()(prompts).sum().backward()
    optimizer.step()
    if step % 3 == 0:
        model.eval().generate(prompts, 4)
