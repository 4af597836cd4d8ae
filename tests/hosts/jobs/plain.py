from contextlib import nullcontext

from . import parts


class Job(parts.Job):
    def __init__(self, on):
        self.model = self.host = parts.Net(on)
        self.optimizer = parts.Descent(self.model.parameters(), on)
        self.loaders = {
            "train": parts.loader(on=on),
            "eval": parts.loader(parts.EVAL_BATCHES, on, "eval data"),
        }
        self.profiler = None

    def attach(self, profiler):
        self.profiler = profiler
        return [profiler.attach(self.model, optimizer=self.optimizer), self]

    def remove(self):
        self.profiler = None

    def batches(self, stream):
        loader = self.loaders[stream]
        return self.profiler.iterate(loader, stream) if self.profiler else loader

    def run(self):
        with self.profiler or nullcontext():
            for _ in range(2):
                for batch in self.batches("train"):
                    parts.update(self.model, self.optimizer, batch)
                for batch in self.batches("eval"):
                    parts.infer(self.model, batch)

    def touched(self):
        return [self.model, self.optimizer]
