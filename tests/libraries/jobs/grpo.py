"""TRL's GRPO on a tiny model with random weights. It generates once for every two updates."""

import time

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

set_seed(0)
words = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]
splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), pad_token_id=0, eos_token_id=1, **sizes))
model.save_pretrained("model")
lengths = []


def reward(completion_ids, **_):
    time.sleep(0.02)  # a judge that is asked over the network
    lengths.append([len(ids) for ids in completion_ids])
    return [float(length) for length in lengths[-1]]


config = GRPOConfig(
    "out",
    max_steps=24,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    steps_per_generation=4,
    num_generations=4,
    max_completion_length=24,
    beta=0.1,
    use_cpu=True,
    bf16=False,
    save_strategy="no",
    logging_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
prompts = Dataset.from_dict({"prompt": [f"w{number % 30} w1 w2" for number in range(64)]})
GRPOTrainer("model", reward, config, prompts, processing_class=tokenizer).train()
print(lengths)
