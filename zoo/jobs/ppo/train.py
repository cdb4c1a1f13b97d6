"""PPO from stable-baselines3, with its logger, a monitor of episodes, an evaluation and a saved model."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

env = make_vec_env("CartPole-v1", seed=0, monitor_dir="out/episodes")
model = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, device="cpu", seed=0)
model.set_logger(configure("out/log", ["stdout", "csv", "json", "tensorboard"]))
model.learn(64)
model.save("out/ppo")
print("reward", evaluate_policy(model, make_vec_env("CartPole-v1", seed=1), n_eval_episodes=1))
