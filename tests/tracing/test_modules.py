"""Time and FLOPs by module, on real models."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from composer_loopprof import Profiler, cyclic_schedule
from composer_loopprof.analysis.modules import costliest
from composer_loopprof.views.modules import modules_line

DELAY_S = 0.05


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * DELAY_S)
        return gradient


class Slow(nn.Linear):
    def forward(self, inputs):
        time.sleep(DELAY_S)
        return SlowBackward.apply(super().forward(inputs))


class Net(nn.Module):
    def __init__(self, run=lambda block, inputs: block(inputs)):
        super().__init__()
        self.run, self.first = run, nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(kind(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)) for kind in (nn.Linear, Slow)
        )

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = self.run(block, hidden)
        return hidden


def profiled(model, inputs, call=None, attach=True, **options):
    """Gives the stream's report, for one traced step."""
    profiler = Profiler(cyclic_schedule(warmup=1, active=1), folder="run", quiet=True, **options)
    with profiler:
        handle = profiler.attach(model) if attach else None
        for batch in profiler.iterate([inputs] * 3):
            (call or model)(batch).sum().backward()
    if handle:
        handle.remove()
    assert nn.Module._compiled_call_impl is None
    return profiler.summary().to_dict()["streams"]["train"]


def by_name(stream):
    return {row["name"]: row for row in stream["modules"]}


def slow_ones(stream, key, least_s):
    return [row["name"] for row in stream["modules"] if row[key] >= least_s]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_delays_come_back_under_their_module_with_and_without_checkpointing(reentrant):
    model = Net() if reentrant is None else Net(lambda *call: checkpoint(*call, use_reentrant=reentrant))
    stream = profiled(model, torch.ones(4, 8))
    assert [(row["name"], row["type"]) for row in stream["modules"]] == [
        (name, type(module).__name__) for name, module in model.named_modules()
    ]
    holders = ["", "blocks", "blocks.1", "blocks.1.0"]
    assert slow_ones(stream, "forward_s", DELAY_S) == holders
    assert slow_ones(stream, "backward_s", (2 if reentrant is None else 3) * DELAY_S) == holders
    product = 2 * 4 * 8 * 8
    flops = [by_name(stream)[name]["flops"] for name in ("", "first", "blocks.0", "blocks.1.0", "blocks.1.1")]
    assert flops == [14 * product, 2 * product, 6 * product, 3 * product, None]
    assert costliest(stream["modules"], 1)[0][0].name == "blocks.1.0"


def test_a_shared_module_has_one_row_and_counts_for_each_caller():
    shared = Slow(8, 8)
    stream = profiled(nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared)), torch.ones(4, 8))
    calls = {row["name"]: (row["flops"] / 512 + 1) // 3 for row in stream["modules"]}
    assert calls == {"": 3, "0": 1, "0.0": 3, "1": 2}
    assert by_name(stream)["1"]["backward_s"] >= 4 * DELAY_S


def test_models_that_were_not_attached_are_found():
    student, teacher = Net(), nn.Sequential(nn.Linear(8, 8))
    stream = profiled(student, torch.ones(4, 8), lambda x: nn.MSELoss()(student(x), teacher(x)), attach=False)
    assert {"", "blocks.1.0", "Sequential", "Sequential.0"} <= set(by_name(stream))
    assert "MSELoss" not in by_name(stream)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_distributed_wrappers(wrapper, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = call = Net()
        if wrapper == "ddp":
            call = nn.parallel.DistributedDataParallel(model)
        else:
            mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
            for part in (*model.blocks, model):
                pytest.importorskip("torch.distributed.fsdp").fully_shard(part, mesh=mesh)
        stream = profiled(model, torch.ones(4, 8), call)
    finally:
        dist.destroy_process_group()
    assert slow_ones(stream, "backward_s", 2 * DELAY_S)[-1] == "blocks.1.0"
    assert slow_ones(stream, "forward_s", DELAY_S)[-1] == "blocks.1.0"
    assert stream["throughput"]["flops_per_step"] == 14 * 512


class OwnCall(nn.Linear):
    def __call__(self, inputs):
        return super().__call__(inputs)


@pytest.mark.parametrize("how", ["model", "wrapped", "block", "in place", "function"])
@pytest.mark.parametrize("layer", [nn.Linear, OwnCall])
def test_a_compiled_region_is_one_row_and_is_not_compiled_again(how, layer):
    torch.compiler.reset()
    model = call = nn.Sequential(nn.Linear(8, 8), nn.Sequential(layer(8, 8), nn.ReLU()))
    compiled = lambda part: torch.compile(part, backend="aot_eager")  # noqa: E731
    if how == "model":
        model = call = compiled(model)
    elif how == "wrapped":
        call = compiled(model)
    elif how == "block":
        model[1] = compiled(model[1])
    elif how == "in place":
        model[1].compile(backend="aot_eager")
    else:
        call = compiled(lambda inputs: model(inputs))
    with torch._dynamo.config.patch(error_on_recompile=True):
        stream = profiled(model, torch.ones(4, 8), call)
    torch.compiler.reset()
    with_block = ["", "1"] if layer is OwnCall else ["", "0", "1"]
    expected = {"model": [""], "wrapped": [""], "function": []}.get(how, with_block)
    assert [row["name"] for row in stream.get("modules", [])] == expected
    assert all(row["backward_s"] > 0 and row["flops"] for row in stream.get("modules", []))
    assert stream["throughput"]["flops_per_step"] == 5 * 512
    assert nn.Module._compiled_call_impl is torch._dynamo.OptimizedModule._compiled_call_impl is None


def resnet():
    model = pytest.importorskip("torchvision").models.resnet18()
    return model, torch.ones(8, 3, 64, 64), model


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, **sizes))
    return model, torch.ones(8, 128, dtype=torch.long), lambda inputs: model(inputs).logits


@pytest.mark.parametrize("make", [resnet, bert])
def test_the_top_level_modules_explain_a_real_models_operator_time(make):
    stream = profiled(*make())
    top = [row for row in stream["modules"] if row["name"] and "." not in row["name"]]
    operators_s = sum(row["self_s"] for row in stream["operators"] if row["phase"] in ("forward", "backward"))
    assert 0.9 <= sum(row["forward_s"] + row["backward_s"] for row in top) / operators_s <= 1.5


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, (3, 5), dilation=2, padding="same"),
        nn.ConvTranspose2d(8, 4, 4, stride=2),
        nn.Flatten(2),
        nn.Conv1d(4, 6, 5, stride=3),
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8, bias=False)), (4, 5, 32)),
        (convolutions, (2, 3, 20, 20)),
    ],
)
def test_flops_equal_torchs_own_count(make, shape):
    model, inputs = make(), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(inputs).sum().backward()
    rates = profiled(model, inputs, peak_flops=1e12)["throughput"]
    assert rates["flops_per_step"] == counter.get_total_flops()
    assert rates["mfu"] == approx(rates["flops_per_s"] / 1e12)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer_has_the_closed_forms_flops(autocast):
    batch, length, width, layers = 2, 64, 32, 2
    layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(9, width), nn.TransformerEncoder(layer, layers))
    call = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(model.__call__)
    stream = profiled(model, torch.ones(batch, length, dtype=torch.long), call)
    per_token = layers * (6 * 12 * width**2 + 12 * length * width)
    assert stream["throughput"]["flops_per_step"] == batch * length * per_token
    assert stream["throughput"]["mfu"] is None and 0 < stream["flop_count"]["uncounted_share"] < 1
    assert "1.layers.*.self_attn" in [row.name for row, _ in costliest(stream["modules"], 8)]


def test_a_forward_that_compiled_code_computes_again_is_not_counted():
    def run(inputs):
        return checkpoint(model, inputs, use_reentrant=False)

    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU())
    stream = profiled(model, torch.ones(4, 8, requires_grad=True), torch.compile(run, backend="aot_eager"))
    assert sum(row["count"] for row in stream["flop_count"]["rates"]) == 8
    assert stream["throughput"]["flops_per_step"] == 6 * 512


@pytest.mark.parametrize("has_closure", [False, True])
def test_the_optimizers_products_are_not_the_models(has_closure):
    class Orthogonal(torch.optim.Optimizer):
        def step(self, closure=lambda: None):
            closure()
            model.weight.grad @ model.weight.grad

    def train():
        model(torch.ones(4, 8)).sum().backward()

    model = nn.Linear(8, 8)
    optimizer = Orthogonal(model.parameters(), {})
    with Profiler(cyclic_schedule(warmup=1, active=1), folder="run", quiet=True) as profiler:
        profiler.attach(model, optimizer=optimizer)
        for _ in profiler.iterate(range(3)):
            if has_closure:
                optimizer.step(train)
            else:
                train()
                optimizer.step()
    assert profiler.summary().to_dict()["streams"]["train"]["throughput"]["flops_per_step"] == 2 * 512


def test_unlike_layers_of_one_sequential_are_told_apart():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))))
    text = " ".join(modules_line(profiled(model, torch.ones(8, 8, 32, 32))["modules"]))
    assert "3 layers (Conv2d)" in text and "3 layers (BatchNorm2d)" in text


def test_a_layers_number_does_not_read_as_a_count():
    modules = profiled(nn.Sequential(nn.Linear(256, 256)), torch.ones(256, 256))["modules"]
    assert "layer 0 (Linear)" in " ".join(modules_line(modules))


@pytest.mark.parametrize("wrong", [0, -1, True, "989e12", float("nan")])
def test_a_wrong_peak_is_refused(wrong):
    with pytest.raises(ValueError, match="peak_flops must be"):
        Profiler(peak_flops=wrong)


def test_an_error_of_rounding_is_not_shown_as_a_modules_own_time():
    rows = [("", "Net", 1.0, 0.8), ("body", "Linear", 0.2, 0.1), ("head", "Linear", 0.2, 0.7)]
    modules = [
        dict(zip(("name", "type", "forward_s", "backward_s"), row, strict=True), flops=0) for row in rows
    ]
    [own] = [row for row, _ in costliest(modules, 8) if row.name == "(model), own code"]
    assert (own.forward_s, own.backward_s) == (pytest.approx(0.6), 0)
