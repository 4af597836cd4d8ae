# A torchvision ResNet on a folder of images, laid out as train/<class>/* and val/<class>/*.
#   loopprof train yamls/resnet.yaml variables.images=path/to/images variables.classes=10

variables:
  images: ???
  classes: 10
  size: 224
  batch_size: 32
  workers: 2

run_name: resnet
seed: 17
max_duration: 1ep

profiler:
  folder: runs/{run_name}
  schedule: {skip_first: 1, warmup: 1, active: 3}
  torch_prof_use_gzip: true

model:
  _target_: composer.models.ComposerClassifier
  num_classes: ${variables.classes}
  module:
    _target_: torchvision.models.resnet18
    num_classes: ${variables.classes}

train_dataloader:
  _target_: composer_loopprof.demo.loader
  batch_size: ${variables.batch_size}
  num_workers: ${variables.workers}
  shuffle: true
  dataset:
    _target_: torchvision.datasets.ImageFolder
    root: ${variables.images}/train
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: torchvision.transforms.RandomResizedCrop, size: "${variables.size}"}
        - {_target_: torchvision.transforms.RandomHorizontalFlip}
        - {_target_: torchvision.transforms.ToTensor}

eval_dataloader:
  _target_: composer_loopprof.demo.loader
  batch_size: ${variables.batch_size}
  num_workers: ${variables.workers}
  dataset:
    _target_: torchvision.datasets.ImageFolder
    root: ${variables.images}/val
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: torchvision.transforms.Resize, size: "${variables.size}"}
        - {_target_: torchvision.transforms.CenterCrop, size: "${variables.size}"}
        - {_target_: torchvision.transforms.ToTensor}

optimizers:
  _target_: composer.optim.DecoupledSGDW
  lr: 0.05
  momentum: 0.9

algorithms:
  - _target_: composer.algorithms.LabelSmoothing

callbacks:
  - _target_: composer.callbacks.SpeedMonitor
