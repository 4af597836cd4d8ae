"""A real Transformers fine-tune, padded to full length and padded to each batch's longest sample."""

from pathlib import Path

import pytest
import torch

from composer_loopprof import Profiler

pytestmark = pytest.mark.usefixtures("on_a_free_machine")

transformers = pytest.importorskip("transformers")


def fine_tuned(**padding):
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    collator = transformers.DataCollatorWithPadding(transformers.BertTokenizerFast("vocab.txt"), **padding)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=9, **sizes))
    rows = [{"input_ids": [7] * (12 + number % 8), "labels": number % 2} for number in range(8 * 15)]
    arguments = transformers.TrainingArguments(
        "output", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, collator, rows)
    profiler = Profiler(folder=padding["padding"], trace_streams=[])
    profiler.attach(trainer)
    trainer.train()
    report = profiler.summary().to_dict()
    return [finding["kind"] for finding in report["findings"]], report["streams"]["train"]["throughput"]


def test_padding_comes_first_and_dynamic_padding_cures_it():
    kinds, full = fine_tuned(padding="max_length", max_length=256)
    assert kinds[0] == "padding" and full["padding_share"] == pytest.approx(1 - 15.5 / 256)
    kinds, dynamic = fine_tuned(padding="longest")
    assert "padding" not in kinds and dynamic["tokens_per_s"] > full["tokens_per_s"]


def test_padding_is_read_before_accelerate_moves_the_batch(monkeypatch):
    class OnAGpu(torch.Tensor):
        is_cpu = False

    def move(batch, *_, **__):
        return {**batch, "attention_mask": batch["attention_mask"].as_subclass(OnAGpu)}

    monkeypatch.setattr("accelerate.data_loader.send_to_device", move)
    throughput = fine_tuned(padding="max_length", max_length=32)[1]
    assert throughput["padding_share"] == pytest.approx(1 - 15.5 / 32)
