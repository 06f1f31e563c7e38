"""A `verifiers` taskset of one turn."""

import verifiers.v1 as vf

__all__ = ["LettersTaskset"]


class LettersTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def code_points(self, trace: vf.Trace) -> float:
        return sum(map(ord, trace.last_reply)) % 101 / 101

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class LettersTaskset(vf.Taskset[LettersTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in range(10**9):
            yield LettersTask(vf.TaskData(prompt=f"Say {number}", system_prompt="Be brief"))
