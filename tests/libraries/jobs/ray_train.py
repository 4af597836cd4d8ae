"""Two workers of Ray Train, with two epochs of six steps and a pause in each phase."""

import argparse
import os
import time

import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * 6 * 8

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((32,), index / 100)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        time.sleep(0.04)
        y = self.layer(x)
        y.register_hook(lambda _: time.sleep(0.08))
        return y


def train(config):
    model = ray.train.torch.prepare_model(Network())
    loader = ray.train.torch.prepare_data_loader(DataLoader(Rows(), batch_size=8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        for step, x in enumerate(loader):
            loss = model(x).pow(2).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if config["fails"] and (epoch, step) == (1, 2):
                raise ArithmeticError("the loss has diverged")
        ray.train.report({"loss": loss.item()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fail", action="store_true")
    config = {"fails": parser.parse_args().fail}
    ray.init(include_dashboard=False)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.25}),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
    ).fit()
