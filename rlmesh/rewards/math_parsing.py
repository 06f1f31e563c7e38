"""Read all of an answer's text into lists, equations and SymPy expressions.

Lists, units and words are read here. Each formula between them goes to math-verify's parser,
without the steps in which math-verify would drop a part of it.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig

from rlmesh.rewards.math_words import (
    FUNCTIONS,
    GREEK,
    NUMBERS,
    QUALIFIER,
    SCALES,
    is_word,
    known_unit,
)


@dataclass(frozen=True)
class Term:
    """A formula or some words. Two terms that both have a unit, or a choice, must agree in it."""

    text: str
    unit: str | None = None  # or a numeral's base
    choice: str | None = None  # the C of "(C) 12"
    is_percentage: bool = False
    as_product: str | None = None  # of "3 m", where m may be a variable after all


@dataclass(frozen=True)
class Group:
    """A bare list, a set, a tuple, an interval or a ratio."""

    text: str
    kind: str  # its two brackets, ":" for a ratio, or "" for a bare list
    items: tuple["Answer", ...]


@dataclass(frozen=True)
class Equation:
    text: str
    sides: tuple["Answer", ...]


Answer = Term | Group | Equation

_LONGEST_ANSWER = 2000  # characters
_LONGEST_PHRASE = 8  # words
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?"
_POWER_OF_TEN = r"(?: ?\\(?:times|cdot) ?10\^\{?-?\d+\}?)?"
_TEXT = (
    r"\\(?:text(?:bf|it|rm|sc|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol)\s*"
    r"\{((?:[^{}]|(?<=[_^])\{[^{}]*\})*)\}"
)
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]*\})*\}|\\pi|\w"
_GREEK = r"\\(?:alpha|beta|lambda|mu|omega|pi|rho|sigma|tau|theta)"
_UPRIGHT = "\ue000"  # stands before letters that were set as text, and so are no variables


def _variable_d(match: re.Match[str]) -> str:
    """Outside an integral d is a variable, or dx/dt would be a derivative that comes to 0."""
    return "d" if r"\int" in match.string else "{d}"


def _braced_fraction(match: re.Match[str]) -> str:
    top, bottom = (part if part.startswith("{") else f"{{{part}}}" for part in match.groups())
    return rf"\frac{top}{bottom}"


def _superscript(match: re.Match[str]) -> str:
    exponent = unicodedata.normalize("NFKC", match[0]).replace("\u2212", "-")
    return f"^{exponent}" if len(exponent) == 1 else f"^{{{exponent}}}"


def _fraction_character(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{top}}}{{{bottom}}}"


_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ",
    "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "≈": r"\approx ",
    "\u222a": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "√": " sqrt", "°": r"^\circ ",
    "¢": " cents", "\uff0c": ",", "\uff1b": ";", "\uff08": "(", "\uff09": ")", "~": " ",
    _UPRIGHT: " ",
})  # fmt: skip

# Each rewrites one way of writing a thing into the usual one. They apply in this order.
_SPELLINGS = (
    ("[⁺⁻]?[⁰¹²³⁴-⁹]+", _superscript),
    ("[¼-¾⅐-⅞]", _fraction_character),
    (r"^[\s*`\"]+|[\s*`\"]+$|(?<!\.)\.[\s*]*$", ""),
    (r"^(\$[^$]*\d) (?=[a-zA-Z]{1,2}\$$)", r"\1"),  # in $3 m$, m is a variable
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
    (r"\\?\$|(?<!\\)\\[()\[\]]|[€£¥₹]", " "),
    (r"(?<!\\)\\[,;:! ]|\\q?quad|\\(?:display|text)style|\\rm\b", " "),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (rf"\\frac\s*({_ARGUMENT})\s*({_ARGUMENT})", _braced_fraction),
    (r"(\.\d+)\s*(?:\\[lc]?dots|\.\.\.)\s*$", r"\1"),
    (r"^\s*\\\{\s*[a-z]\s*(?:\\mid|\||:)(.*[<>\\].*)\\\}\s*$", r"\1"),  # {x | x > 1} is x > 1
    (r"\\[dt]binom", r"\\binom"),
    (r"\\([lg]e)q(?:slant)?(?![a-z])", r"\\\1 "),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree", r"^\\circ "),
    (r"\^\s*(?:\\prime|\{\s*\\prime\s*\})", "'"),
    (r"\^\s*\{\s*\\prime\s*\\prime\s*\}", "''"),
    (r"\\(?:text|mathrm)\{([deijxz])\}", r" \1"),
    (r"\\AA\b", "Å"),
    (r"\\mu\s*(\\(?:text|mathrm)\{)\s*", r"\1μ"),
    (r"(?<=\d)\s*\\text\{\s*\(([a-z ]{3,})\)\}", r"\\text{ \1}"),
    (rf"(?<=[_^]){_TEXT}", r"{\1}"),
    (rf"(?<=[_^]\{{){_TEXT}", r"\1"),
    (_TEXT, rf" {_UPRIGHT}\1 "),
    (rf"{_UPRIGHT}\s*(?![\sA-Za-zµμΩÅ])", " "),
    (rf"{_UPRIGHT}\s*", _UPRIGHT),
    (rf"(?<=\d)(?:\^\{{)?(?:\s*{_UPRIGHT})?(?:st|nd|rd|th)\b\s*(?:\}}\s*$|$)", ""),
    (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
    (rf"(?:,\s*)?{_UPRIGHT}?\b(?:and|or)\b|{_UPRIGHT}(?:AND|OR)\b", " , "),
    (rf"{_UPRIGHT}?\bper ?cent\b|\\%", "%"),
    (rf"{_UPRIGHT}?\binfinity\b|(?<!\\)\binf\b", r"\\infty "),
    (r"(?<=[\d%)])(?:x| +x +)(?=\.?\d)", r" \\times "),
    (r"(?<=[\w)])\s*\*\*\s*", "^"),
    (r"(?<!\\)sqrt\s*(\d+)", r"\\sqrt{\1}"),
    (r"(?<!\\)sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (rf"(?<![\\a-zA-Z{_UPRIGHT}])(?!sec\b\s*$)({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (rf"(?<![\\a-zA-Z{_UPRIGHT}])({GREEK})\b(?! [a-z]{{3}})", r"\\\1"),
    (r"(?i)^\s*negative (?=[\d\\])", "-"),
    (r"\s+", " "),
    (r"^[ ,]+|(?:[ ,]|(?<!\.)\.)+$", ""),
)

# Each spares the parser a thing that it would misread or refuse.
_FOR_THE_PARSER = (
    (r"(?<![\w.])(\d+\.?\d*)[eE]\+?(-?\d+)(?![\d.])", r"{\1\\cdot 10^{\2}}"),
    (r"(?<![\d.,])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?<=\d)\s*(?=\(|\\binom)", r"\\cdot "),  # 2(3) would be read as a mixed number, 2 + 3
    (r"(\\[a-z]+[_^]\d+)\\cdot (?=\()", r"\1"),  # but \log_2(8) is no product
    (r"(?<![\\a-zA-Z])([a-zA-Z]*[a-eh-zA-Z])\s*(?=\([^(),]+[-+])", r"\1\\cdot "),  # n(n+1) is one
    (rf"({_GREEK})\s*(?=\([^(),]+[-+])", r"\1\\cdot "),
    (r"(?<![\\a-zA-Z])d(?=\s*[a-zA-Z\\])", _variable_d),
    (r"(?<![\\a-zA-Z])I(?![a-zA-Z_])", "I_{0}"),  # or it would be the imaginary unit
    (r"(?<![\\a-zA-Z])([eE])_\{?(\w+)\}?", r"Q_{\1\2}"),  # e and E take no subscript
    (r"\\hbar", "h_{bar}"),
    (r"\\gamma(?![a-z_])", "g_{gamma}"),  # or it would be the gamma function
    (r"([a-zA-Z])('+)", lambda match: f"{match[1]}_{{{'p' * len(match[2])}}}"),
    (r"\\(d?dot)\s*\{(\\?[a-zA-Z]+)\}(?:_\{?(\w+)\}?)?", r"\2_{\1\3}"),
    (r"_\{?\\odot\}?", "_{sun}"),
    (r"_\{\s*\\(max|min)\s*\}", r"_{\1}"),
    (r"\\(?:angle|triangle)", ""),
)


@lru_cache(maxsize=1024)
def parse(text: str) -> Answer:
    """Return the structure of an answer. Nothing in it is left out but spacing and currency."""
    if len(text) > _LONGEST_ANSWER:
        return Term(text)
    text = text.translate(_SYMBOLS)
    if r"\begin" not in text:
        text = re.sub(r"\\\\(?=[a-zA-Z])", r"\\", text)  # escaped once too often
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return _structure(text)


def is_understood(answer: Answer) -> bool:
    """Return whether every part of an answer is a formula that parses, or a short phrase."""
    if isinstance(answer, Group):
        are_phrases = {isinstance(item, Term) and is_phrase(item) for item in answer.items}
        return len(are_phrases) == 1 and all(map(is_understood, answer.items))
    if isinstance(answer, Equation):
        return all(map(is_understood, answer.sides))
    if is_phrase(answer):
        return len(answer.text.split()) <= _LONGEST_PHRASE
    words = re.findall(r"(?<!\S)[A-Za-z][a-z]+(?![^\s:.])", answer.text)
    has_prose = any(is_word(word) for word in words) and not _is_algebra(answer.text, words)
    return not has_prose and expression(answer.text) is not None


def is_phrase(term: Term) -> bool:
    """Return whether a term is words alone, which are compared letter by letter."""
    if not re.fullmatch(r"[^\W\d_]+(?:[ '.-]+[^\W\d_]+)*", term.text):
        return False
    words = re.findall(r"[^\W\d_]+", term.text)
    return any(is_word(word) or (len(word) > 1 and not word.isascii()) for word in words)


@lru_cache(maxsize=1024)
def expression(latex: str) -> Any:
    """Return what SymPy makes of the whole formula, or None."""
    latex = latex.replace(_UPRIGHT, "")
    if not latex or len(latex) > _LONGEST_ANSWER:
        return None
    if re.fullmatch(r"[-+]?\d+", latex):
        return sympy.Integer(int(latex))
    if re.fullmatch(_NUMBER, latex):
        return sympy.Float(latex)
    latex = re.sub(r"(\d*)\.(\d*)\\overline\{(\d+)\}", _repeating_decimal, latex)
    for pattern, replacement in _FOR_THE_PARSER:
        latex = re.sub(pattern, replacement, latex)
    if re.search(r"(?<![\^_\d])(?<!sqrt)\d+ \d|dots|\.\.|\d_", latex):
        return None  # the parser would add the two numbers, or skip the dots or the subscript
    try:
        value = latex2sympy(
            latex,
            is_real=None if "i" in re.findall(r"\\[a-zA-Z]+|.", latex) else True,
            convert_degrees=True,
            normalization_config=NormalizationConfig(malformed_operators=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:  # the parser raises no narrower type
        return None
    return None if value in (sympy.zoo, sympy.nan) else value


def _is_algebra(text: str, words: list[str]) -> bool:
    """In "x + at", two letters beside an operator are two variables."""
    is_beside_operator = re.search(r"[-+] [a-z]{2}|[a-z]{2} [-+]", text) is not None
    return is_beside_operator and all(len(word) == 2 for word in words)


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _structure(text: str) -> Answer:
    text = text.strip()
    if len(rows := _split(text, ";")) > 1:
        return Group(text, "", tuple(map(_structure, rows)))
    if len(items := _split(_without_thousands_separators(text), ",")) > 1:
        return Group(text, "", tuple(map(_structure, items)))
    text = items[0]
    exact, *approximations = _split(text, r"\\approx")
    if approximations and re.search(r"\d|\\pi", re.sub(r"_\{?\w+", "", exact)):
        return _structure(exact)
    if len(sides := _split(text, r"(?<![<>!])=|\\in(?![a-z])|\\approx")) > 1:
        if not sides[0]:
            return _structure(sides[-1])
        if re.fullmatch(_NUMBER, sides[0]) and re.fullmatch("[a-zA-Z]", sides[-1]):
            sides.reverse()
        return Equation(text, tuple(map(_structure, sides)))
    if len(parts := _split(text, ":")) > 1 and not re.match(r"\d\d?:[0-5]\d\b", text):
        return Group(text, ":", tuple(map(_structure, parts)))
    if bracketed := re.fullmatch(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})", text):
        opening, inside, closing = bracketed.groups()
        items = _split(inside, "[,;]")
        if _is_balanced(inside) and (len(items) > 1 or opening == r"\{"):
            return Group(text, opening[-1] + closing[-1], tuple(map(_structure, items)))
        if _is_balanced(inside) and opening == "{":
            return _structure(inside)
    if len(signs := re.findall(r"\\pm|\\mp", text)) == 1:
        both = (_structure(text.replace(signs[0], sign)) for sign in "+-")
        return Group(text, "", tuple(both))
    return _term(text)


def _without_thousands_separators(text: str) -> str:
    """Join 1,000 and 1 000, except within brackets, where (2,251,252) is a tuple."""
    if re.search(r"[(\[]|\\\{", text):
        return text
    grouped = r"(?<![\d.^_])(?<!\d,)[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?!,?\d)"
    return re.sub(grouped, lambda match: match[0].replace(match[1], ""), text)


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(
        rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text
    ):
        depth += bool(match["open"]) - bool(match["close"])
        if depth == 0 and not match["close"]:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return False
    return depth == 0


def _term(text: str) -> Term:
    if choice := re.fullmatch(rf"{_UPRIGHT}?(?:\( ?([A-Ja-e]) ?\)|([A-J])\)?)", text):
        return Term(choice[1] or choice[2], choice=(choice[1] or choice[2]).upper())
    labelled = re.fullmatch(rf"{_UPRIGHT}?(?:\(([A-E])\)|([A-E])[.)]) (.+)", text)
    if labelled and not re.search(r"\([A-E]\)", labelled[3]):
        return replace(_term(labelled[3]), choice=labelled[1] or labelled[2])
    if numeral := re.fullmatch(r"(-?\d[\dA-F.]*) ?_ ?\{?[ (]*(\w+)[ )]*\}?", text):
        base = NUMBERS.index(numeral[2]) if numeral[2] in NUMBERS else numeral[2]
        return Term(numeral[1], unit=f"base {base}")
    if text.endswith("%"):
        return replace(_term(text[:-1].strip()), is_percentage=True)
    for word, scale in SCALES.items():
        text = re.sub(rf"(?<=[\d}}]) {_UPRIGHT}?{word}s?\b", rf" \\cdot {scale}", text)
    value, unit = _value_and_unit(text)
    value = " ".join(value.replace(_UPRIGHT, "").split())
    if value.lower() in NUMBERS:
        return Term(str(NUMBERS.index(value.lower())), unit)
    may_be_product = unit and re.search(r"(?<=[\d })])[a-zA-Z]{1,2}$", text)
    return Term(value, unit, as_product=text if may_be_product else None)


def _value_and_unit(text: str) -> tuple[str, str | None]:
    """Take off the words that follow a value, if they only say what it measures."""
    if not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text, degrees = re.subn(rf"\^\\circ(?: {_UPRIGHT}?[CF]\b)?", "", text)
        if degrees:
            return text, known_unit("degree")
    if arc := re.fullmatch(rf"({_NUMBER})('+)", text):
        return arc[1], arc[2]
    letters = rf"{_UPRIGHT}?(?:[^\W\d_]+|\\mu\b|\\Omega)"
    power = r"(?: ?\^ ?(?:-?\d|\{ ?-?\d ?\}))?"
    words = rf"{letters}{power}(?:(?:[ /.'-]|\\cdot)+{letters}{power})*\.?"
    for gap in re.finditer(rf"(?<=[\w}})!]) ?(?={_UPRIGHT})|(?<=[\d}})]) ?|(?<=\\pi) ", text):
        value = text[: gap.start()]
        rest = text[gap.end() :]
        if not (re.fullmatch(words, rest) and _is_balanced(value)):
            continue
        names = re.findall(r"[^\W\d_]+", rest)
        if re.fullmatch(r"[^\d\\]*[a-z]{2}", value) or QUALIFIER.search(" ".join(names)):
            break  # it is all one phrase, or the words change the value
        name = names[1] if names[0] in ("square", "sq", "cubic") and names[1:] else names[0]
        if rest.startswith(_UPRIGHT) or _is_unit(value, gap[0], name):
            return value, known_unit(name)
    return text, None


def _is_unit(value: str, gap: str, letters: str) -> bool:
    """Decide for plain letters: "5 m" and "5cm" have a unit, and "6m" has a variable."""
    if re.match(r"[\u0400-\uffff]", letters):  # of a script in which no variable is written
        return True
    if known_unit(letters) is None:
        return bool(gap) and len(letters) > 2 and is_word(letters)
    if len(letters) == 1 or letters == "mg":
        return bool(gap) and re.fullmatch(_NUMBER + _POWER_OF_TEN, value) is not None
    return True
