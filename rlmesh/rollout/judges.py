"""Plan a run's judges, and send each question to the judge's own replicas or to its endpoint."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from rlmesh.chat.format import ChatFormat
from rlmesh.config.judge import Judge
from rlmesh.config.schema import ChatConfig, Config
from rlmesh.config.validation import JUDGE_SERVING_FIELDS
from rlmesh.errors import ConfigError
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.hf.weights import fetch_weights
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.placement import JudgeModel
from rlmesh.placement.sizing import size_judge
from rlmesh.rewards.endpoint import Endpoint, read_key
from rlmesh.rewards.judge import CutOffVerdict, JudgeReward
from rlmesh.rollout.questions import Questions
from rlmesh.rollout.split import Split
from rlmesh.serving.router import RequestGroup

# The room in a judge's context for a row's columns, besides the policy's longest episode.
_COLUMN_TOKENS = 1024


class Judges:
    """All the judges of a run. Local judges with the same name share one pool of replicas."""

    def __init__(
        self, splits: list[Split], config: Config, hardware: Hardware, typical_tokens: int
    ) -> None:
        """Check the splits' judges, and size a pool for each local one. This reads no weights.

        `typical_tokens` is the usual length of the policy's prompt and completion together.
        """
        self.local: dict[str, Judge] = {}  # the first judge of each name that has no endpoint
        self.models: dict[str, JudgeModel] = {}
        self._questions: dict[str, Questions] = {}
        self._endpoints: dict[str, Endpoint] = {}
        by_name: dict[str, list[Judge]] = {}
        for judge in _judges_of(splits):
            if judge.endpoint is None:
                by_name.setdefault(str(judge.name), []).append(judge)
        for name, judges in by_name.items():
            self.local[name] = judges[0]
            self._plan_pool(name, judges, config, hardware, typical_tokens)
        self.check(splits)

    def check(self, splits: list[Split]) -> None:
        """Raise ConfigError unless every judge of these splits can be asked."""
        for judge in _judges_of(splits):
            if judge.endpoint is not None:
                read_key(judge)
                continue
            name = str(judge.name)
            if name not in self.local:
                raise ConfigError(f"judge {name} has no pool: those are planned when a run starts")
            for field in ("model", "chat_args", *JUDGE_SERVING_FIELDS):
                if getattr(judge, field) != getattr(self.local[name], field):
                    raise ConfigError(f"two judges named {name} differ in {field}; rename one")
            if judge.max_tokens >= self._questions[name].max_context:
                raise ConfigError(f"judge {name}'s max_tokens leave no room for a question")
            self._questions[name].check(judge)

    def fetch_weights(self) -> None:
        """Download each local judge's weights into the folder of its spec, and check them."""
        for name, model in self.models.items():
            spec = fetch_weights(model.spec, self.local[name].model)
            self.models[name] = replace(model, spec=spec)

    async def ask(
        self, open_group: Callable[[str], RequestGroup], judge: Judge, question: str
    ) -> str:
        """Return a judge's verdict. `open_group` takes a place in the pool of a local judge."""
        if judge.endpoint is not None:
            key = repr(replace(judge, template="", parse=str))  # each task has a copy of its judge
            if key not in self._endpoints:
                self._endpoints[key] = Endpoint(judge)
            return await self._endpoints[key].ask(question)
        name = str(judge.name)
        questions = self._questions[name]
        request = questions.request(judge, question)
        request_group = open_group(name)
        try:
            output = await request_group.sample(request)
        finally:
            request_group.end_episode()
        verdict = questions.verdict(request, output)
        return CutOffVerdict(verdict) if output.finish == "length" else verdict

    async def close(self) -> None:
        """Close the connections to the judges' endpoints."""
        for endpoint in self._endpoints.values():
            await endpoint.close()

    def _plan_pool(
        self,
        name: str,
        judges: list[Judge],
        config: Config,
        hardware: Hardware,
        typical_tokens: int,
    ) -> None:
        """Size the pool that these judges share, for the longest of their templates."""
        first = judges[0]
        try:
            tokenizer, spec = open_model(first.model)
            chat_config = ChatConfig(template_args=first.chat_args, date=config.chat.date)
            chat = ChatFormat(tokenizer, chat_config, spec.folder, bool(spec.vision))
            own_tokens = max(
                len(tokenizer.encode(f"{judge.system}{judge.template}")) + judge.max_tokens
                for judge in judges
            )
            needed_tokens = own_tokens + (config.rollout.max_context or 0) + _COLUMN_TOKENS
            max_context = first.max_context or min(needed_tokens, spec.max_positions)
            if max_context > spec.max_positions:
                raise ConfigError(
                    f"max_context={max_context} is past the model's {spec.max_positions}"
                )
            spec = replace(spec.for_context(max_context), fp8=first.precision == "fp8")
            self.models[name] = size_judge(
                first, spec, config, hardware, max_context, own_tokens + typical_tokens
            )
        except ConfigError as error:
            raise ConfigError(f"judge {name}: {error}") from None
        self._questions[name] = Questions(chat, max_context, config.seed)


def _judges_of(splits: Iterable[Split]) -> list[Judge]:
    rewards = (reward for split in splits for reward in split.rewards)
    return [reward.judge for reward in rewards if isinstance(reward, JudgeReward)]
