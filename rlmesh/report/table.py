"""A run's metrics, as a list that a notebook shows as a table."""

from html import escape

from rlmesh.types import Metrics

# The metrics whose names begin with these are shown, in this order.
_COLUMN_PREFIXES = (
    "step",
    "reward",
    "eval_reward",
    "eval_pass",
    "loss",
    "eval_loss",
    "kl",
    "eval_kl",
    "entropy",
    "grad_norm",
    "logprob_gap",
    "seconds",
)
_MAX_ROWS = 30


class MetricsTable(list[Metrics]):
    """A list of metrics, one line for each step, of which a notebook shows the last ones."""

    def _repr_html_(self) -> str:
        present = dict.fromkeys(
            name for line in self for name, value in line.items() if value is not None
        )
        names = [name for name in present if not name.startswith("reward_")]  # those are times
        columns = [name for prefix in _COLUMN_PREFIXES for name in names if name.startswith(prefix)]
        rows = ["".join(f"<th>{escape(name)}</th>" for name in columns)]
        for line in self[-_MAX_ROWS:]:
            cells = ("" if line.get(name) is None else f"{line[name]:.5g}" for name in columns)
            rows.append("".join(f"<td>{cell}</td>" for cell in cells))
        caption = ""
        if len(self) > _MAX_ROWS:
            caption = f"<caption>The last {_MAX_ROWS} of {len(self)}</caption>"
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{caption}{body}</table>"
