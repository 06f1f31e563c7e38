"""The built-in rewards."""

import pytest

from rlmesh import rewards
from rlmesh.contracts import TokenSequence
from tests import tiny


def test_the_built_in_rewards():
    assert [rewards.exact_match(" 7\n", answer) for answer in (7, "7", "007")] == [1, 1, 0]
    fits = rewards.matches(r"<a>.+</a>")
    assert [fits(text) for text in ("<a>1\n2</a>\n", "<a>1</a> so", "")] == [1, 0, 0]
    episodes = [tiny.episode(sequences=[TokenSequence([0] * n, [-1.0] * n)]) for n in (3, 5, 9)]
    assert list(map(rewards.length_penalty(4, 8), episodes)) == [0, -0.25, -1]


@pytest.mark.parametrize(
    ("completion", "answer", "mark"),
    [
        ("So she has 1,000 eggs.", "1000", 1),
        ("It is \\boxed{0.5}", "\\frac{1}{2}", 1),
        ("It is \\boxed{2}", "2\\sqrt{3}", 0),
        ("$\\boxed{\\sqrt{12}}$", "2\\sqrt{3}", 1),
        ("A: 18", "16 - 7 = 9, and 9 * 2 = 18\n#### 18", 1),
        ("A: 9", "16 - 7 = 9, and 9 * 2 = 18\nA: 18", 0),
        ("A: 6", "$2 * 2 = $<<2*2=4>>4, and $4 + $2 = $<<4+2=6>>6\nA: 6", 1),
        ("0.00001", 1e-05, 1),
        ("No idea", 18, 0),
    ],
)
def test_math_answers(completion, answer, mark):
    assert rewards.math_answer(completion, answer) == mark
