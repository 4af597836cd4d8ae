from ignite.engine import Engine, Events

from . import parts


class Note:
    def __init__(self, on, place):
        self.on, self.place = on, place

    def __call__(self):
        self.on(self.place)


class Job(parts.Job):
    slow_callback = ("Note#2", "ITERATION_COMPLETED")

    def __init__(self, on):
        self.on, self.model = on, parts.Net(on)
        self.optimizer = parts.Descent(self.model.parameters(), on)
        self.host = Engine(lambda engine, batch: parts.update(self.model, self.optimizer, batch))
        self.evaluator = Engine(lambda engine, batch: parts.infer(self.model, batch))
        for place in ("quick callback", "callback"):
            self.host.add_event_handler(Events.ITERATION_COMPLETED, Note(on, place))
        held_out = parts.loader(parts.EVAL_BATCHES, on, "eval data")
        self.host.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.evaluator.run(held_out))

    def attach(self, profiler):
        return [
            profiler.attach(self.host, model=self.model, optimizer=self.optimizer),
            profiler.attach(self.evaluator, stream="eval", model=self.model),
        ]

    def run(self):
        self.host.run(parts.loader(on=self.on), max_epochs=2)

    def touched(self):
        return [self.host, self.evaluator, self.model, self.optimizer]
