"""Generates with a model of Transformers': alone, over a loader, or to train on the answers."""

import sys
import time

import torch

from tests.support.speaker import answer, speaker

model = speaker(time.spend, prefill_s=300, token_s=100)
if "alone" in sys.argv:
    for _ in range(5):
        answer(model, [2, 8])
        time.spend(100)
else:
    optimizer = torch.optim.AdamW(model.parameters())
    answer(model, [8])
    for _ in range(2):
        for lengths in torch.utils.data.DataLoader([2, 8] * 3, batch_size=2):
            texts = answer(model, lengths.tolist())
            model(texts, labels=texts).loss.backward()
            optimizer.step()
        for lengths in torch.utils.data.DataLoader([8] * 2):
            answer(model, lengths.tolist())
