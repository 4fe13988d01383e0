"""The reward models that are served, whose head has two layers where a classifier has one."""

import mlx.nn as nn

# For each architecture, the number of values that it gives for a token.
REWARD_LABELS = {"Qwen2ForRewardModel": 1, "Qwen2ForProcessRewardModel": 2}


def reward_head(hidden_size: int, num_labels: int) -> list[nn.Module]:
    return [nn.Linear(hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, num_labels)]
