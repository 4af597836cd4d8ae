"""The shapes of reinforcement learning's loops. An environment's step takes as long as logging does."""

import copy
import sys

import torch
from parts import LOGGING, Net, loader, model_and_optimizer, show, spend, update

X = torch.ones(2, 4)


class Game:
    def step(self, move):
        spend(LOGGING)
        return X, 1.0, False

    advance = step


def judge(answers):
    spend(LOGGING)
    return answers.sum()


policy, optimizer = model_and_optimizer()
env = game = eval_env = Game()


def on_policy():
    """It acts in eval mode, as an evaluation would, and asks for the last state's value."""
    for _ in range(3):
        policy.eval()
        for _ in range(5):
            with torch.no_grad():
                move = policy(X)
            state, _score, _done = game.step(move)
        with torch.no_grad():
            policy(state)
        policy.train()
        for _ in range(4):
            update(optimizer, policy(X).sum())


def without_names():
    for _ in range(3):
        for _ in range(6):
            with torch.no_grad():
                policy(X)
        for _ in range(4):
            update(optimizer, policy(X).sum())


def off_policy():
    """It acts with gradients on, learns only after a while, and has a target network."""
    target = copy.deepcopy(policy).eval()
    for turn in range(15):
        env.step(policy(X).detach())
        if turn >= 3:
            with torch.no_grad():
                goal = target(X) + target(-X)
            update(optimizer, (policy(X) - goal).sum())


def evaluate():
    for _ in range(2):
        with torch.no_grad():
            env.step(policy(X))


def evaluated():
    """A function evaluates, so does the loop itself, and so do the last lines."""
    evaluate()
    for _ in range(3):
        for _ in range(5):
            with torch.no_grad():
                env.step(policy(X))
        for _ in range(4):
            update(optimizer, policy(X).sum())
        for _ in range(2):
            with torch.no_grad():
                eval_env.step(policy(X))
    for _ in range(2):
        with torch.no_grad():
            env.step(policy(X))


def episodes():
    """Its evaluation leaves gradients on, and an episode's `break` jumps straight to the next episode."""

    def play_to_test():
        for _ in range(2):
            env.step(policy(X))

    play_to_test()
    for _ in range(12):
        for turn in range(9):
            env.step(policy(X))
            if turn == 1:
                update(optimizer, policy(X).sum())
                break


def policy_gradient():
    """It learns from the very calls that acted, and has no name that says so."""

    def play():
        for _ in range(2):
            odds = torch.distributions.Categorical(logits=policy(X))
            move = odds.sample()
            _state, score, _done = game.advance(move)
            yield odds.log_prob(move).sum() * score

    for _ in range(12):
        update(optimizer, sum(play()))


def actor_critic():
    """The critic is asked between the draw and the move, and again behind it."""
    for _ in range(12):
        total = 0
        for _ in range(2):
            move = torch.distributions.Categorical(logits=policy(X)).sample()
            value = policy(X)
            state, _score, _done = game.step(move)
            total += (policy(state) - value).sum()
        update(optimizer, total)


def online():
    for _ in range(12):
        odds = policy(X).softmax(-1)
        _state, score, _done = game.step(odds.multinomial(1))
        update(optimizer, odds.sum() * score)


def autoencoder():
    """This is no reinforcement learning, although it draws and then unpacks three values."""
    for _ in range(3):
        for _ in range(4):
            code = policy(X)
            noise = torch.distributions.Normal(0, 1).sample()
            loss, _error, _divergence = (code + noise).flatten()[:3].unbind()
            update(optimizer, loss)


def answers():
    """It samples answers to a loader's prompts, token by token, and has them judged."""
    for x in loader(12):
        with torch.no_grad():
            for _ in range(3):
                x = policy(x)
            rewards = judge(x)
        update(optimizer, policy(x).sum() * rewards)


def two_views():
    """This is no reinforcement learning: an average of the weights sees two views, and is evaluated."""
    average = Net().requires_grad_(False)
    for _ in range(3):
        for _ in range(4):
            with torch.no_grad():
                goal = average(X) + average(-X)
            update(optimizer, (policy(X) - goal).sum())
        policy.eval()
        with torch.no_grad():
            for _ in range(2):
                policy(X)
        policy.train()


globals()[sys.argv[1]]()
show(policy)
