"""An algorithm of stable-baselines3's, with an evaluation now and then."""

import sys

import gymnasium
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

torch.set_num_threads(1)
if sys.argv[1] == "PPO":
    model, turns = PPO("MlpPolicy", "CartPole-v1", n_steps=512, n_epochs=4, seed=0), 4096
elif sys.argv[1] == "DQN":
    model, turns = DQN("MlpPolicy", "CartPole-v1", learning_starts=100, seed=0), 1300
else:
    model, turns = SAC("MlpPolicy", "Pendulum-v1", learning_starts=100, batch_size=32, seed=0), 250
judged = Monitor(gymnasium.make(model.env.envs[0].spec.id, max_episode_steps=5))
model.learn(turns, EvalCallback(judged, n_eval_episodes=1, eval_freq=turns // 2 - 1, verbose=0))
