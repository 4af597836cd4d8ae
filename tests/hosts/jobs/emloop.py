import emloop
from emloop.hooks import StopAfter

from . import parts


class Model(emloop.AbstractModel):
    input_names, output_names, restore_fallback = ("x", "y"), (), None

    def __init__(self, on):
        self.on, self.net = on, parts.Net(on)
        self.optimizer = parts.Descent(self.net.parameters(), on)

    def run(self, batch, train, stream):
        assert type(stream) is emloop.datasets.StreamWrapper
        if train:
            parts.update(self.net, self.optimizer, (batch["x"], batch["y"]))
        else:
            parts.infer(self.net, (batch["x"],))
        return {}

    def save(self, name_suffix):
        self.on("checkpoint")


class Data:
    def __init__(self, on):
        self.on = on

    def train_stream(self):
        return ({"x": x, "y": y} for x, y in parts.loader(on=self.on))

    def eval_stream(self):
        return ({"x": x, "y": y} for x, y in parts.loader(parts.EVAL_BATCHES, self.on, "eval data"))


class Note(emloop.AbstractHook):
    def __init__(self, on, place):
        super().__init__()
        self.on, self.place = on, place

    def after_batch(self, stream_name, batch_data):
        if stream_name == "train":
            self.on(self.place)


class Job(parts.Job):
    slow_callback = ("Note#2", "after_batch")

    def __init__(self, on, hooks=(), **options):
        self.wrapped = Model(on)
        self.model = self.wrapped.net
        hooks = [Note(on, "quick callback"), Note(on, "callback"), StopAfter(epochs=2), *hooks]
        options = {"extra_streams": ["eval"], "skip_zeroth_epoch": True, **options}
        self.host = emloop.MainLoop(self.wrapped, Data(on), hooks, **options)

    def attach(self, profiler):
        return [profiler.attach(self.host, model=self.model, optimizer=self.wrapped.optimizer)]

    def run(self):
        self.host.run_training()

    def touched(self):
        return [self.host, self.model, self.wrapped, self.wrapped.optimizer, *self.host._hooks]
