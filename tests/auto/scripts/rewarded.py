import time

import torch

from tests.support.speaker import answer, speaker


def judge(texts):
    time.spend(500)
    return texts.float().mean()


model = speaker(time.spend, prefill_s=300, token_s=100)
optimizer = torch.optim.AdamW(model.parameters())
for lengths in torch.utils.data.DataLoader([2, 8] * 6, batch_size=2):
    texts = answer(model, lengths.tolist())
    reward = judge(texts)
    (reward * model(texts, labels=texts).loss).backward()
    optimizer.step()
