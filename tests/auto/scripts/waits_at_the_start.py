import json
import time
from contextlib import suppress

import torch

from composer_loopprof.analysis.status import statuses
from composer_loopprof.auto import start_up
from composer_loopprof.store.folder import RunFolder

start_up.RECORD_AFTER_S, start_up.LOOK_EVERY_S = 0, 0.1


def wait_for_a_lock():
    while True:
        time.sleep(0.5)
        with suppress(ValueError):
            beat = statuses(RunFolder("run").run().launches[-1])[0].beat
            if beat.standstill and beat.standstill.seconds > 0.2:
                return beat


seen = wait_for_a_lock()
print(json.dumps([seen.span, seen.stack[-1]]))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
