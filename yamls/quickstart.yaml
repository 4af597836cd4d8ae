# A small language model on the sources of Python's standard library. Offline, on any CPU.
#   loopprof train yamls/quickstart.yaml
# Top-level keys are the arguments of composer.Trainer; `_target_` names what to call.

run_name: quickstart
seed: 17
max_duration: 2ep
eval_interval: 1ep
progress_bar: false

profiler:
  folder: runs/{run_name}
  schedule: {skip_first: 5, wait: 0, warmup: 1, active: 4, repeat: 1}
  sys_prof_memory: true
  sys_prof_disk: true
  sys_prof_net: true

model:
  _target_: composer_loopprof.demo.SmallLanguageModel
  width: 128
  layers: 2

train_dataloader:
  _target_: composer_loopprof.demo.loader
  dataset: {_target_: composer_loopprof.demo.SourceText, samples: 960}
  batch_size: 32
  shuffle: true

eval_dataloader:
  _target_: composer_loopprof.demo.loader
  dataset: {_target_: composer_loopprof.demo.SourceText, samples: 256, validation: true}
  batch_size: 32

optimizers:
  _target_: torch.optim.AdamW
  lr: 3e-3

schedulers:
  _target_: composer.optim.CosineAnnealingWithWarmupScheduler
  t_warmup: 10ba

algorithms:
  - _target_: composer.algorithms.GradientClipping
    clipping_type: norm
    clipping_threshold: 1.0

callbacks:
  - _target_: composer.callbacks.SpeedMonitor
    window_size: 10
  - _target_: composer.callbacks.LRMonitor
  - _target_: composer.callbacks.OptimizerMonitor
    batch_log_interval: 20
