"""Actors send experience to one learner, which broadcasts its weights back. It needs torch."""

import multiprocessing

import torch

import framelane as fl


def run_actor() -> None:
    policy, version = torch.nn.Linear(4, 1), 0
    with fl.Reader("weights", mode="latest") as weights, fl.Writer("steps", connect=True) as steps:
        for _ in range(100):
            if fl.wait([weights], timeout=0 if version else None):
                with weights.read() as frame:
                    policy.load_state_dict({key: torch.from_dlpack(frame[key]) for key in frame})
                    version = frame.seq
            obs = torch.randn(16, 4)
            reward = -(policy(obs).detach() - obs.sum(1, keepdim=True)).square().mean().item()
            steps.write({"obs": obs, "reward": reward, "info": {"version": version}})


if __name__ == "__main__":
    for _ in range(3):
        multiprocessing.get_context("spawn").Process(target=run_actor).start()
    policy = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.05)
    with fl.Writer("weights") as weights, fl.Reader("steps", collect=3) as steps:
        weights.write(policy.state_dict())
        for step in steps:
            obs = torch.from_dlpack(step["obs"])
            optimizer.zero_grad()
            (policy(obs) - obs.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            weights.write(policy.state_dict())
            print(f"{step.writer}: reward {step['reward']:.4f}, weights {step['info']['version']}")
