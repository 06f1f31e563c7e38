"""A user's script whose every function prints, and whose episodes do not all want to end."""

import asyncio
import subprocess
import sys
import time
from contextlib import suppress

import rlmesh
from tests import runs


def prompt(row):
    print("prompt\n" * 1000)
    return f"Say {row['number']}"


def reward(completion):
    subprocess.run(["seq", "10000"], check=True)
    print(completion)
    return len(completion)


async def leave():
    sys.exit()


async def stay():
    while True:
        with suppress(BaseException):
            await asyncio.sleep(1000)


async def play(chat, number):
    print(await chat.send())
    if number == 0:
        await asyncio.to_thread(time.sleep, 1000)
    elif number == 1:
        await stay()
    elif number == 2:
        await asyncio.create_task(stay())
    elif number == 3:
        await asyncio.create_task(leave())


if __name__ == "__main__":
    config = runs.letters()
    rows = [{"number": number} for number in range(6)]
    config.task = rlmesh.Task(rows, reward, prompt=prompt, episode=play)
    config.out = sys.argv[1]
    config.steps = 1
    config.algorithm.kl = 0
    config.rollout.prompts = 6
    config.rollout.group_size = 2
    config.rollout.reward_timeout_s = 2
    with rlmesh.Experiment(config) as run:
        run.train()
    print("for the flush at exit")
