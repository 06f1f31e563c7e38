"""A run's metrics, as a list that a notebook shows as a table."""

from html import escape

from rlmesh.types import Metrics

_COLUMNS = (
    "step",
    "reward",
    "eval_reward",
    "eval_pass",
    "loss",
    "kl",
    "entropy",
    "grad_norm",
    "logprob_gap",
    "seconds",
)
_ROWS = 30


class MetricsTable(list[Metrics]):
    def _repr_html_(self) -> str:
        names = dict.fromkeys(k for line in self for k, value in line.items() if value is not None)
        columns = [
            n
            for start in _COLUMNS
            for n in names
            if n.startswith(start) and not n.startswith("reward_")
        ]
        rows = ["".join(f"<th>{escape(name)}</th>" for name in columns)]
        for line in self[-_ROWS:]:
            cells = ("" if line.get(name) is None else f"{line[name]:.5g}" for name in columns)
            rows.append("".join(f"<td>{cell}</td>" for cell in cells))
        caption = f"<caption>The last {_ROWS} of {len(self)}</caption>" * (len(self) > _ROWS)
        return f"<table>{caption}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
