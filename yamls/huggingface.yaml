# Fine-tunes a Hugging Face language model. Needs `pip install "transformers<4.54"`.
#   loopprof train yamls/huggingface.yaml

variables:
  model: distilbert/distilgpt2  # a name on the Hub, or a local folder
  text: null                    # a folder of *.txt or *.py files; null: the standard library's sources
  length: 128
  batch_size: 4
  tokenizer:
    _target_: transformers.AutoTokenizer.from_pretrained
    _args_: ["${variables.model}"]

run_name: huggingface
seed: 17
max_duration: 20ba

profiler:
  folder: runs/{run_name}
  schedule: {skip_first: 1, warmup: 1, active: 2}
  torch_prof_use_gzip: true

model:
  _target_: composer.models.HuggingFaceModel
  tokenizer: ${variables.tokenizer}
  model:
    _target_: transformers.AutoModelForCausalLM.from_pretrained
    _args_: ["${variables.model}"]

train_dataloader:
  _target_: composer_loopprof.demo.loader
  batch_size: ${variables.batch_size}
  shuffle: true
  dataset:
    _target_: composer_loopprof.demo.SourceText
    samples: 400
    length: ${variables.length}
    folder: ${variables.text}
    tokenizer: ${variables.tokenizer}

optimizers:
  _target_: torch.optim.AdamW
  lr: 5e-5

schedulers:
  _target_: composer.optim.LinearWithWarmupScheduler
  t_warmup: 2ba

callbacks:
  - _target_: composer.callbacks.SpeedMonitor
  - _target_: composer.callbacks.LRMonitor
