"""The built-in rewards."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmesh import rewards
from rlmesh.types import TokenSequence
from tests import tiny


def test_the_built_in_rewards():
    assert [rewards.exact_match(" 7\n", answer) for answer in (7, "7", "007")] == [1, 1, 0]
    fits = rewards.matches(r"<a>.+</a>")
    assert [fits(text) for text in ("<a>1\n2</a>\n", "<a>1</a> so", "")] == [1, 0, 0]
    episodes = [tiny.episode(sequences=[TokenSequence([0] * n, [-1.0] * n)]) for n in (3, 5, 9)]
    assert list(map(rewards.length_penalty(4, 8), episodes)) == [0, -0.25, -1]


MISSING = [
    None,
    math.nan,
    np.float32("nan"),
    pd.NA,
    pd.NaT,
    "",
    " \n",
    [],
    [None, ""],
    np.array([]),
]


@pytest.mark.parametrize("answer", MISSING)
@pytest.mark.parametrize("grader", [rewards.exact_match, rewards.math_answer])
def test_a_missing_answer_leaves_the_episode_out(grader, answer):
    assert [grader(text, answer) for text in (str(answer), "", "0")] == [None] * 3


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (pd.Series([12, None])[0], ["12", "12.0"], ["120", "012", "nan"]),
        (100.0, ["100"], ["1", "1E+2"]),
        (np.float32(0.1), ["0.1"], ["0"]),
        (1e-05, ["0.00001", "1e-05"], ["0"]),
        (np.int64(0), ["0"], [""]),
        (False, ["False"], ["0"]),
        ("007", ["007"], ["7"]),
        ("12.0", ["12.0", "12"], ["12.", "12.00"]),
        ("007.0", ["007.0"], ["007", "7"]),
        ("1.10", ["1.10"], ["1.1"]),
        ("None", ["None"], [""]),
        (np.array(["Paris", "paris"]), ["Paris", "paris"], ["Rome"]),
        ([3, 1], ["[3, 1]"], ["3", "[1, 3]"]),
        (["a", "b"], ["['a', 'b']", "b"], ["ab"]),
    ],
)
def test_exact_match_reads_a_cell_as_its_owner_wrote_it(answer, right, wrong):
    assert [text for text in right + wrong if rewards.exact_match(text, answer)] == right


# A gold answer, boxed answers that say the same, and boxed answers that do not.
BOXED = [
    # Numbers
    ("2⁴", ["16", "2^4"], ["2", "24"]),
    ("10⁻³", ["0.001"], ["10", "1000"]),
    ("1⅓", ["4/3"], ["1", "1/3"]),
    ("25¢", ["25", "25 cents"], ["2", "25 dollars"]),
    ("2 theta", [r"2\theta"], ["2"]),
    ("3 alpha particles", ["3"], ["4"]),
    ("negative 4", ["-4"], ["4"]),
    (r"3\times10^{8} m/s", ["300000000"], ["3"]),
    ("Day 5", ["Day 5", "5"], ["6"]),
    (r"\frac{1}{2}", ["0.5", r"\dfrac12", "1/2", "½", ".50"], ["1", "2", "-0.5"]),
    (r"2\sqrt{3}", [r"\sqrt{12}", "2√3", "2*sqrt(3)", "3.464102"], ["2", "3.46", "3.464103"]),
    (r"\frac{1}{3}", ["0.333333", r"0.\overline{3}", r"\frac13 \approx 0.33"], ["0.33", "0.3"]),
    ("2.5e-12", [r"2.5 \times 10^{-12}", r"\frac{5e-12}{2}"], ["0", "2.6e-12", "2.5e-13"]),
    (r"\pi \cdot 10^{-30}", [r"\frac{\pi}{10^{30}}"], [r"\pi \cdot 10^{-31}", "0"]),
    ("2^{900}", ["4^{450}"], ["2^{900}+1"]),
    ("1,200", ["1200", "1{,}200", r"1,\!200", "1 200", "1200.00"], ["1", "200", "1.2"]),
    ("073", ["73"], ["7"]),
    ("6", ["2(3)", "x = 2 + 4 = 6", r"\text{six}", r"\log_2(64)"], ["2(4)", "2 4", "6m", "6x"]),
    (r"3\frac{1}{4}", ["13/4", "3 1/4"], ["3", "3/4"]),
    ("5 million", ["5,000,000", r"5 \text{ million}"], ["5"]),
    ("41_6", ["41_{6}", "41"], ["41_7", "42_6"]),
    (r"\frac{1}{1+i}", [r"\frac{1-i}{2}"], [r"\frac{1+i}{2}"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    (np.float32(0.1), ["1/10"], ["0"]),
    (np.int64(12), ["12"], [r"12\pi", r"12 \text{ or } 13", r"12 \text{ squared}", r"12 + \foo"]),
    # Units
    (r"7\pi \text{ feet}", [r"7\pi", r"7\pi\ \mathrm{ft}"], ["7", r"7\pi \text{ meters}"]),
    (r"\$4,\!250.50", ["4250.5", r"\$4,250.50", "4250.5 dollars"], ["4", "4250"]),
    (r"\frac{45}2\text{ degrees}", [r"22.5^\circ", "22.5°", "22.5"], ["45"]),
    (r"30^\circ, 60^\circ", ["60, 30"], ["30"]),
    (r"\frac12", [r"\sin 30^\circ"], [r"\sin 30"]),
    (r"9 \mbox{ cm}^2", ["9", "9cm^2", "9 square centimeters"], ["81", "9 km"]),
    ("5 m", ["5", r"5\text{ meters}"], ["5 cm"]),
    ("3", [r"3\,\mathrm{m\,s^{-1}}", r"3\ \mu\text{m}", r"3 \text{ in all}", "3元"], ["3万"]),
    ("18 eggs", ["18"], ["17 eggs"]),
    (r"12.5\%", ["12.5", "1/8", "12.5 percent"], ["1.25", r"0.125\%"]),
    ("0.25", [r"25\%"], [r"0.25\%", "25"]),
    ("4:30 p.m.", [r"4:30 \text{ PM}", "04:30"], ["4", "2:15", "4:30 a.m."]),
    # Algebra
    ("3xyz", ["3zyx", r"x \cdot 3yz"], ["3", "3xy"]),
    ("4abc", ["4cab"], ["4", "4a"]),
    (r"\frac{1}{m}t", ["t/m"], [r"\frac{1}{m}"]),
    ("$3 m$", ["3 m", "m+2m"], ["3"]),
    ("n(n+1)", ["n^2+n"], ["n+1", "n"]),
    ("R-r", ["-r+R"], ["r-R", "0"]),
    ("N/2", [r"\frac{n}{2}"], ["m/2"]),
    ("|x|", [r"\sqrt{x^2}"], ["x"]),
    ("y = 2x + 3", ["2x+3", "2x - y + 3 = 0"], ["z = 2x + 3", "y = 2x", "3"]),
    ("x + 2y = 4", ["2x + 4y - 8 = 0"], ["4", "x + 2y"]),
    (r"\frac{dv}{dt} + v = 1", [r"\frac{dv}{dt} = 1 - v"], ["v = 1"]),
    ("y' = y", ["y' - y = 0"], ["y'' = y"]),
    # Several parts
    ("2:5", ["4 : 10", r"\frac{2}{5}"], ["2", "5", "5:2"]),
    ("1:2:3", ["2:4:6"], ["1:3:2", "1:6"]),
    ("4 and 9", ["9, 4", r"4 \text{ and } 9", r"\{4, 9\}"], ["4", "9", "4, 9, 16"]),
    ("$100$,$200$", ["200, 100"], ["100200"]),
    (r"0.25 \text{ OR } \frac14", ["1/4"], ["4"]),
    (r"\{x \mid 1 < x < 4\}", ["(1, 4)"], ["[1, 4]"]),
    (r"\frac n 2 + \frac{\sqrt{3}}2", [r"(n + \sqrt3)/2"], ["n/2"]),
    ("-2,-2", ["-2, -2"], ["-2"]),
    ("x=1, y=2", ["y=2, x=1", "(1, 2)", "(x, y) = (1, 2)"], ["x=2, y=1", "2, 1", "y=2"]),
    (r"x = 1 \text{ or } x = 3", ["3, 1", "x = 1, 3"], ["x = 3"]),
    (r"1 \pm \sqrt{2}", [r"1-\sqrt2, 1+\sqrt2"], [r"1+\sqrt2"]),
    ("(3,101,102)", ["(3, 101, 102)", "3, 101, 102"], ["3101102", "(101, 3, 102)"]),
    ("(1,2),(3,4)", ["(3, 4), (1, 2)"], ["(1,2)", "(2,1),(3,4)"]),
    ("(1, 4]", [r"1 < x \le 4", r"x \in (1,4]"], ["(1,4)", "[1,4]", "1, 4"]),
    (r"(-\infty,0)\cup(1,\infty)", [r"x<0 \text{ or } x>1"], [r"(1,\infty)", "x>1"]),
    (r"k \geqslant 2", [r"2 \le k", r"[2, \infty)"], ["k > 2", "2"]),
    (
        r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}",
        [r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}", "(0.5, 3)"],
        [r"\begin{pmatrix} 3 \\ 1/2 \end{pmatrix}"],
    ),
    # Choices and words
    (r"\text{(C)}", ["C", "(c)", r"\textbf{(C)}\ 12"], ["B", "(B) 12", "C, D"]),
    ("(C) 12", ["C", "12"], ["(D) 12", "(C) 13"]),
    (r"\text{east}", ["East", r"\textbf{east}"], ["seat", "west"]),
    ("no solution", [r"\text{No solution.}"], ["solution", "0"]),
    # Lists, as files hold them
    (["6.25\n", "6.3\n"], ["25/4", "6.3"], ["6.2", "6.25, 6.3"]),
    (np.array([r"$\lceil n/3 \rceil$"]), [r"\lceil \frac{n}{3} \rceil"], ["n/3"]),
    (str([r"\frac{3}{4}"]), ["0.75"], ["3"]),
    ([2, 5], ["5, 2", "[2, 5]"], ["2", "5"]),
    # Worked solutions
    ("16 - 7 = 9, and 9 * 2 = 18\n#### 18", ["18"], ["9"]),
    ("$2 * 2 = $<<2*2=4>>4, and $4 + $2 = $<<4+2=6>>6\nA: 6", ["6"], ["4"]),
    (r"As $1+1=2$, it is $\boxed{2\pi}$ for all 3.", [r"2\pi"], ["2", "3"]),
    ("She buys 3 boxes.\nSo she has 3 * 6 = 18 eggs.", ["18"], ["3", "6"]),
    ("3 * 2 = 6\n6 * 3 = 18", ["18"], ["6"]),
    ("In all, 2 bags x 4 pens = 8 pens are left.", ["8"], ["2", "4"]),
    ("The line is 2x + 3y = 6.", ["4x + 6y = 12"], ["6"]),
    ("The answer is 2:3.", ["2:3"], ["2"]),
    ("The area is $4\\pi$.", [r"4\pi"], ["4"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), BOXED, ids=[str(case[0]) for case in BOXED])
def test_an_answer_earns_1_in_any_form_and_0_when_a_part_differs(answer, right, wrong):
    marks = {
        text: rewards.math_answer(rf"So $\boxed{{{text}}}$.", answer) for text in right + wrong
    }
    assert marks == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("So she has 1,000 eggs.", "1000", "1"),
        ("She pays $5 and then $18.", "18", "5"),
        ("After day 3, 18 remain!", "18", "3"),
        ("It takes 9 * 2 = **18** hours", "18", "2"),
        ("It lasts 5 hours (300 minutes).", "300", "5"),
        ("0.00001", 1e-05, 0),
        ("That is 600 x 12 = $7200/year", "7200", "12"),
        ("It grows by 3500 sq. ft.", "3500", "35"),
        ("It costs $4 million.", "4000000", "4000"),
        ("It costs $4 million.", "4", "400"),
        (r"It is 12\pi", r"12\pi", "12"),
        (r"The area is \(12 \pi\) square feet.", r"12\pi", "12"),
        ("The ratio is 2:3.", "2:3", "2"),
        ("The roots are 8 and 27.", "8, 27", "27"),
        ("We get 2abc", "2abc", "2"),
        ("Answer:\nFirst there are 3.\nThen there are 7.", "7", "3"),
        ('{"steps": 2, "answer": 5}', "5", "2"),
        ("합계 5 ✅", "5", "2"),
        ("x + y", "y + x", "x"),
        ("Of 4 options, the answer is (C).", "C", "4"),
        ("**Answer:** 18 dollars in 7 days", "18", "7"),
        ("Answer: 5\nI checked it 2 times.", "5", "2"),
        ("Answer: 5 or maybe 6", None, "5"),
        ("The answer is not 5.", None, "5"),
        ("The answer is less than $5$.", None, "5"),
        ("The answer is 5 and a half.", None, "5"),
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is 5, which is less than 6.", "5", "6"),
        ("It is 3.\n#### 4", "4", "3"),
        ("答案是 42。", "42", "4"),
        ("<think>7</think><answer> 42 </answer> 8", "42", "8"),
        ("<answer>1</answer><answer>\nThere are 42 cats.\n</answer>", "42", "1"),
        (r"<answer>\frac{1}{2}</answer>", "0.5", "1"),
        ("<answer>3 cats or 4 dogs</answer>", None, "4"),
        (r"<answer>It is \boxed{3}, of 4</answer>", "3", "4"),
        (r"$\boxed{3}$. Wait, it is $\boxed{5}$ in 2 ways", "5", "3"),
        (r"$x = \boxed{3}$ and $y = \boxed{5}$", "3, 5", "5"),
        (r"The least is \boxed{3} and the greatest is \boxed{5}", "3, 5", "3"),
        (r"It is 7, so \boxed{7 + \foo}", None, "7"),
        (r"It is 12, so \boxed{12", None, "12"),
        (r"I will use \boxed{}. It is 12.", "12", "0"),
        ("No idea", None, "18"),
        ("\ud800 $ \\( {{{", None, "18"),
    ],
)
def test_a_completions_last_answer_is_read_whole(completion, right, wrong):
    assert right is None or rewards.math_answer(completion, right) == 1
    assert rewards.math_answer(completion, wrong) == 0


@pytest.mark.parametrize(
    "answer",
    [
        "less than 5",
        "All multiples of 5",
        "It is not 5.",
        "5 squared",
        "March 5",
        "5 March",
        r"5 + \foo",
        r"5x \text{ where } x > 0",
        r"1, 3, 5, \ldots",
        "Tom has 4 and Ann has 5.",
    ],
)
def test_an_answer_that_is_not_understood_gives_none_unless_it_is_repeated(answer):
    assert rewards.math_answer(r"\boxed{5}", answer) is None
    assert rewards.math_answer(rf"\boxed{{{answer}}}", answer) == 1


def test_a_cell_that_holds_no_answer_gives_none():
    assert [rewards.math_answer("5", cell) for cell in ("???", "[]", {"value": 5})] == [None] * 3


@given(st.fractions(max_denominator=999), st.fractions(max_denominator=999))
def test_two_fractions_earn_1_exactly_when_they_are_equal(one, other):
    completion = rf"\boxed{{\frac{{{2 * one.numerator}}}{{{2 * one.denominator}}}}}"
    assert rewards.math_answer(completion, str(one)) == 1
    assert rewards.math_answer(completion, str(other)) == (one == other)
