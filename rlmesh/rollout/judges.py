"""A run's judges: what each needs, checked beforehand, and the way of a question to it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from rlmesh.chat.format import ChatFormat
from rlmesh.config.judge import Judge
from rlmesh.config.schema import ChatConfig, Config
from rlmesh.config.validation import SERVING
from rlmesh.errors import ConfigError
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.hf.weights import check_weights, find_model, fingerprint
from rlmesh.placement.hardware import Hardware
from rlmesh.placement.placement import JudgeModel
from rlmesh.placement.sizing import size_judge
from rlmesh.rewards.endpoint import Endpoint, read_key
from rlmesh.rewards.judge import CutOffVerdict, JudgeReward
from rlmesh.rollout.questions import Questions
from rlmesh.rollout.split import Split
from rlmesh.serving.router import RequestGroup

_ROOM_FOR_COLUMNS = 1024  # tokens, besides the policy's longest episode


class Judges:
    """Those with one name share a pool."""

    def __init__(
        self, splits: list[Split], config: Config, hardware: Hardware, typical_tokens: int
    ) -> None:
        """`typical_tokens` are those of the policy's prompt and answer. This reads no weights."""
        self.local: dict[str, Judge] = {}
        self.models: dict[str, JudgeModel] = {}
        self._questions, self._endpoints = dict[str, Questions](), dict[str, Endpoint]()
        for judge in _of(splits):
            if judge.endpoint is None and (name := str(judge.name)) not in self.local:
                self.local[name] = judge
                self._plan(
                    [j for j in _of(splits) if j.name == name and not j.endpoint],
                    config,
                    hardware,
                    typical_tokens,
                )
        self.check(splits)

    def check(self, splits: list[Split]) -> None:
        """That each of their judges can be asked."""
        for judge in _of(splits):
            if judge.endpoint is not None:
                read_key(judge)
                continue
            if (first := self.local.get(name := str(judge.name))) is None:
                raise ConfigError(f"judge {name} has no pool: those are planned when a run starts")
            for field in ("model", "chat_args", *SERVING):
                if getattr(judge, field) != getattr(first, field):
                    raise ConfigError(f"two judges named {name} differ in {field}; rename one")
            if judge.max_tokens >= self._questions[name].max_context:
                raise ConfigError(f"judge {name}'s max_tokens leave no room for a question")
            self._questions[name].check(judge)

    def fetch_weights(self) -> None:
        """They land in the folder that each model's spec names."""
        for name, model in self.models.items():
            find_model(self.local[name].model, with_weights=True)
            check_weights(Decoder(replace(model.spec, fp8=False), KERNELS[model.kernels]))
            spec = replace(model.spec, fingerprint=fingerprint(model.spec.folder))
            self.models[name] = replace(model, spec=spec)

    async def ask(
        self, open_group: Callable[[str], RequestGroup], judge: Judge, question: str
    ) -> str:
        if judge.endpoint is not None:
            key = repr(replace(judge, template="", parse=str))  # each task has a copy of its judge
            if key not in self._endpoints:
                self._endpoints[key] = Endpoint(judge)
            return await self._endpoints[key].ask(question)
        questions = self._questions[name := str(judge.name)]
        request = questions.request(judge, question)
        request_group = open_group(name)
        try:
            sample = await request_group.sample(request)
        finally:
            request_group.end_episode()
        verdict = questions.verdict(request, sample)
        return CutOffVerdict(verdict) if sample.finish == "length" else verdict

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()

    def _plan(
        self, sharing: list[Judge], config: Config, hardware: Hardware, typical_tokens: int
    ) -> None:
        judge, name = sharing[0], str(sharing[0].name)
        try:
            tokenizer, spec = open_model(judge.model)
            chat_config = ChatConfig(template_args=judge.chat_args, date=config.chat.date)
            chat = ChatFormat(tokenizer, chat_config, spec.folder, bool(spec.vision))
            own = max(
                len(tokenizer.encode(f"{j.system}{j.template}")) + j.max_tokens for j in sharing
            )
            enough = own + (config.rollout.max_context or 0) + _ROOM_FOR_COLUMNS
            context = judge.max_context or min(enough, spec.max_positions)
            if context > spec.max_positions:
                raise ConfigError(f"max_context={context} is past the model's {spec.max_positions}")
            spec = replace(spec, fp8=judge.precision == "fp8")
            self.models[name] = size_judge(
                judge, spec, config, hardware, context, own + typical_tokens
            )
        except ConfigError as error:
            raise ConfigError(f"judge {name}: {error}") from None
        self._questions[name] = Questions(chat, context, config.seed)


def _of(splits: Iterable[Split]) -> list[Judge]:
    return [f.judge for split in splits for f in split.rewards if isinstance(f, JudgeReward)]
