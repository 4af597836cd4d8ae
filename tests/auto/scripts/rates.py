"""Twelve iterations, in which optimizers update at different rates."""

import sys

import torch
from parts import LOGGING, loader, model_and_optimizer, show, spend, update

critic, for_critic = model_and_optimizer()
actor, for_actor = model_and_optimizer()
X = torch.ones(2, 4)


def delayed():
    for iteration in range(12):
        update(for_critic, critic(X).sum())
        if iteration % 2 == 0:
            for _ in range(2):
                update(for_actor, actor(X).sum())


def delayed_first():
    for iteration, x in enumerate(loader(12)):
        if iteration % 3 == 2:
            update(for_actor, actor(x).sum())
        update(for_critic, critic(x).sum())


def nested():
    batches = iter(loader(36))
    for _ in range(12):
        for _ in range(3):
            update(for_critic, critic(next(batches)).sum())
        update(for_actor, actor(X).sum())


def regularized():
    for iteration in range(12):
        update(for_critic, critic(X).sum())
        update(for_actor, actor(X).sum())
        if iteration % 4 == 1:
            update(for_actor, actor(X).square().sum())


def ensemble():
    for _ in range(12):
        for model, optimizer in ((critic, for_critic), (actor, for_actor)):
            update(optimizer, model(X).sum())


def one_after_the_other():
    for _ in range(2):
        for _ in range(3):
            update(for_critic, critic(X).sum())
        for _ in range(3):
            update(for_actor, actor(X).sum())


def once_an_epoch():
    for _ in range(2):
        for x in loader(5):
            update(for_critic, critic(x).sum())
        update(for_actor, actor(X).sum())


globals()[sys.argv[1]]()
spend(10 * LOGGING)
show(actor)
