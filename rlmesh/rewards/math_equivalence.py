"""Decide whether a given answer says the same as the gold one."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from rlmesh.rewards.math_parsing import Answer, Equation, Group, Term, expression, is_phrase

_DIGITS = 50  # to which numbers are evaluated
_DECIMAL_PLACES = 6  # to which a rounded decimal must be right
_SIGNIFICANT_DIGITS = 4  # which it must have as well, since a tiny number has no such places
_FLOAT_ERROR = 1e-12  # relative, as in a column that holds 0.1 + 0.2
_CLOCK_TIME = re.compile(r"0?(\d\d?:[0-5]\d(?::[0-5]\d)?)")


def is_equivalent(gold: Answer, given: Answer) -> bool:
    """Return whether `given` has every part of `gold`, each with the same value, and no other."""
    if isinstance(gold, Equation) or isinstance(given, Equation):
        return _same_equations(gold, given)
    if isinstance(gold, Group) and isinstance(given, Group):
        return _same_groups(gold, given)
    if isinstance(gold, Term) and isinstance(given, Term):
        return _same_terms(gold, given)
    return _same_group_and_term(gold, given)


def _same_equations(gold: Answer, given: Answer) -> bool:
    """Either side may leave out the "x =" before a value, or show its working."""
    if isinstance(gold, Equation) and isinstance(given, Equation):
        first = is_equivalent(gold.sides[0], given.sides[0]) or _is_working(gold)
        if first and is_equivalent(gold.sides[-1], given.sides[-1]):
            return True
        return _are_rearrangements(gold, given)
    if isinstance(gold, Equation):
        if isinstance(given, Group) and not given.kind and _names(given):
            return _same_in_order(_assignments(gold), given.items)
        return (_is_name(gold.sides[0]) or _is_working(gold)) and is_equivalent(
            gold.sides[-1], given
        )
    assert isinstance(given, Equation)
    if isinstance(gold, Group) and not gold.kind and _names(gold):
        return _same_in_order(gold.items, _assignments(given))
    return is_equivalent(gold, given.sides[-1])


def _assignments(equation: Equation) -> list[Answer]:
    """Turn (x, y) = (1, 2) into x = 1 and y = 2, and x = 1, 2 into x = 1 and x = 2."""
    left = equation.sides[0]
    right = equation.sides[-1]
    if not isinstance(right, Group):
        return [equation]
    names = left.items if isinstance(left, Group) else [left] * len(right.items)
    if len(names) != len(right.items):
        return [equation]
    return [Equation(equation.text, pair) for pair in zip(names, right.items, strict=True)]


def _is_name(side: Answer) -> bool:
    """Return whether the side only names the result, as x, f(n), v_0 and (x, y) do."""
    if isinstance(side, Group):
        return all(map(_is_name, side.items))
    return not re.search(r"[-+^]|^\d", re.sub(r"_\{[^{}]*\}|\([^()]*\)$", "", side.text))


def _is_working(equation: Equation) -> bool:
    """Return whether it is arithmetic, such as 9 * 2 = 18, of which only the result matters."""
    ends = equation.sides[0].text + " " + equation.sides[-1].text
    return not re.search(r"[a-zA-Z]", re.sub(r"\\(?:frac|times|cdot|div|sqrt|pi)", "", ends))


def _are_rearrangements(gold: Equation, given: Equation) -> bool:
    """Return whether one equation is the other, moved about and multiplied by a number."""
    sides = [expression(e.sides[end].text) for e in (gold, given) for end in (0, -1)]
    if not all(isinstance(side, sympy.Expr) for side in sides):
        return False
    left, right, given_left, given_right = map(_exact, _in_one_alphabet(sides))
    if not (left - right).free_symbols:
        return False
    ratio = sympy.cancel(
        sympy.numer(sympy.together(left - right))
        / sympy.numer(sympy.together(given_left - given_right))
    )
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _names(group: Group) -> set[str]:
    return {item.sides[0].text for item in group.items if isinstance(item, Equation)}


def _same_groups(gold: Group, given: Group) -> bool:
    kinds = {gold.kind, given.kind}
    if kinds == {":"}:
        return _same_in_order(_proportions(gold), _proportions(given))
    if kinds <= {"", "{}"}:
        # The values of x = 1, y = 2 are told apart by their names, or else by their order.
        if len(_names(gold)) > 1 and not _names(given):
            return _same_in_order(gold.items, given.items)
        return _same_in_any_order(_members(gold), _members(given))
    are_alike = len(kinds) == 1 or kinds == {"", "()"}
    is_vector = len(gold.items) > 2 and kinds <= {"", "()", "[]"}
    return (are_alike or is_vector) and _same_in_order(gold.items, given.items)


def _proportions(ratio: Group) -> list[Answer]:
    return [Term(rf"\frac{{{item.text}}}{{{ratio.items[-1].text}}}") for item in ratio.items]


def _members(group: Group) -> list[Answer]:
    """Return a list's items, with both values of each that has a plus-or-minus sign."""
    members: list[Answer] = []
    for item in group.items:
        value = item.sides[-1] if isinstance(item, Equation) else item
        if isinstance(value, Group) and not value.kind and re.search(r"\\pm|\\mp", value.text):
            members += _assignments(item) if isinstance(item, Equation) else value.items
        else:
            members.append(item)
    return members


def _same_in_order(gold: Sequence[Answer], given: Sequence[Answer]) -> bool:
    return len(gold) == len(given) and all(map(is_equivalent, gold, given))


def _same_in_any_order(gold: Sequence[Answer], given: Sequence[Answer]) -> bool:
    if len(gold) != len(given):
        return False
    unmatched = list(given)
    for item in gold:
        likeliest_first = sorted(unmatched, key=lambda other: other != item)
        match = next((other for other in likeliest_first if is_equivalent(item, other)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _same_group_and_term(gold: Group | Term, given: Group | Term) -> bool:
    """A ratio may be a fraction, an interval an inequality, and a tuple a column vector."""
    group, term = (gold, given) if isinstance(gold, Group) else (given, gold)
    assert isinstance(group, Group)
    if group.kind == ":":
        return len(group.items) == 2 and is_equivalent(_proportions(group)[0], term)
    is_one_value = len(group.items) == 1 or (not group.kind and " , " in group.text)
    if is_one_value and all(is_equivalent(item, term) for item in group.items):  # 0.5 or 1/2
        return True
    value = expression(term.text)
    if isinstance(value, sympy.MatrixBase):
        items = [expression(item.text) for item in group.items]
        is_vector = group.kind in ("()", "[]") and 1 in value.shape and len(value) == len(items)
        return is_vector and all(map(_same_values, value, items))
    if value is None or isinstance(value, sympy.Expr):
        return False
    if not group.kind and " , " in group.text:  # such as x < 1 or x > 2
        pieces = [_as_set(expression(item.text)) for item in group.items]
        return None not in pieces and _same_values(sympy.Union(*pieces), value)
    return _same_values(expression(group.text), value)


def _same_terms(gold: Term, given: Term) -> bool:
    if gold.unit and given.unit and gold.unit != given.unit:
        return False
    if gold.choice and given.choice:
        if gold.choice != given.choice:
            return False
        if gold.choice in (gold.text.upper(), given.text.upper()):
            return True
    for one, other in ((gold, given), (given, gold)):
        has_variables = not other.unit and re.search(r"(?<![\\a-z])[a-z]", other.text)
        if one.as_product and has_variables and _same_terms(Term(one.as_product), other):
            return True
    if gold.is_percentage != given.is_percentage:
        return _same_percentages(gold, given)
    if _letters(gold.text) == _letters(given.text):
        return True
    if is_phrase(gold):
        return _letters(gold.text).casefold() == _letters(given.text).casefold()
    times = [_CLOCK_TIME.fullmatch(term.text) for term in (gold, given)]
    if times[0] and times[1]:
        return times[0][1] == times[1][1]
    return _same_values(expression(gold.text), expression(given.text))


def _letters(text: str) -> str:
    """Drop the spaces, except those that keep two numbers apart."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _same_percentages(gold: Term, given: Term) -> bool:
    """25% is 0.25, and also 25, as a question that asks for a percentage has it."""
    percentage, number = (gold, given) if gold.is_percentage else (given, gold)
    value = expression(percentage.text)
    if isinstance(value, sympy.Expr) and _same_values(value / 100, expression(number.text)):
        return True
    is_gold_a_share = not gold.is_percentage and re.match(r"0?\.", gold.text)
    return not is_gold_a_share and _same_terms(replace(percentage, is_percentage=False), number)


def _same_values(gold: Any, given: Any) -> bool:
    if gold is None or given is None:
        return False
    if isinstance(gold, sympy.MatrixBase) or isinstance(given, sympy.MatrixBase):
        gold = gold.doit()
        given = given.doit()
        is_same_shape = getattr(gold, "shape", None) == getattr(given, "shape", None)
        return is_same_shape and all(map(_same_values, gold, given))
    gold, given = _in_one_alphabet([gold, given])
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        return _same_expressions(gold, given)
    if isinstance(gold, sympy.Expr) or isinstance(given, sympy.Expr):
        return False
    if gold == given:
        return True
    if gold.free_symbols and given.free_symbols and gold.free_symbols != given.free_symbols:
        return False
    gold_set = _as_set(gold)
    given_set = _as_set(given)
    if gold_set is not None and given_set is not None:
        return bool(gold_set.symmetric_difference(given_set).is_empty)
    return _same_inequalities(gold, given)


def _as_set(value: Any) -> Any:
    """Return a set, or the numbers that satisfy a condition on one variable, or else None."""
    if isinstance(value, sympy.Set):
        return _exact(value)
    is_condition = isinstance(value, sympy.Rel | sympy.And)
    if not is_condition or len(value.free_symbols) != 1 or value.has(AppliedUndef):
        return None
    return sympy.And(*map(_exact, sympy.And.make_args(value))).as_set()


def _same_inequalities(gold: Any, given: Any) -> bool:
    if isinstance(gold, sympy.And) and isinstance(given, sympy.And):
        return len(gold.args) == len(given.args) and all(
            any(_same_inequalities(one, other) for other in given.args) for one in gold.args
        )
    if not (isinstance(gold, sympy.Rel) and isinstance(given, sympy.Rel)):
        return False
    return any(
        gold.rel_op == turned.rel_op
        and _same_expressions(gold.lhs - gold.rhs, turned.lhs - turned.rhs)
        for turned in (given, given.reversed)
    )


def _in_one_alphabet(values: list[Any]) -> list[Any]:
    """Make i the imaginary unit, and ignore case unless one answer uses a letter in both."""
    symbols = {symbol for value in values for symbol in value.atoms(sympy.Symbol)}
    names = [{symbol.name for symbol in value.atoms(sympy.Symbol)} for value in values]
    uses_both_cases = any(len({name.lower() for name in used}) < len(used) for used in names)
    renamed = {
        symbol: sympy.Symbol(symbol.name if uses_both_cases else symbol.name.lower(), real=True)
        for symbol in symbols
    }
    renamed |= {symbol: sympy.I for symbol in symbols if symbol.name == "i"}
    return [value.xreplace(renamed) for value in values]


def _exact(value: Any) -> Any:
    """Evaluate, with each decimal as the fraction that it spells."""
    fractions = {number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}
    return value.xreplace(fractions).doit()


def _same_expressions(gold: sympy.Expr, given: sympy.Expr) -> bool:
    if gold == given:  # which spares working out a tower of powers
        return True
    exact_gold = _exact(gold)
    exact_given = _exact(given)
    if exact_gold == exact_given:
        return not exact_gold.has(sympy.nan, sympy.zoo)
    are_numbers = exact_gold.is_number and exact_given.is_number
    if are_numbers and (_is_rounding(gold, exact_given) or _is_rounding(given, exact_gold)):
        return True
    difference = exact_gold - exact_given
    if _is_plainly_not_zero(difference):
        return False
    return bool(
        sympy.simplify(difference).is_zero or (difference.is_number and difference.equals(0))
    )


def _is_plainly_not_zero(difference: sympy.Expr) -> bool:
    """Try one point, which is much quicker than failing to simplify."""
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 6 * n, 13) for n, symbol in enumerate(symbols)}
    try:
        value = difference.xreplace(point).evalf(_SIGNIFICANT_DIGITS, strict=True)
    except (ArithmeticError, TypeError, ValueError):  # it cancels, or has no value there
        return False
    return bool(value.is_number and value.is_finite and value != 0)


def _is_rounding(written: sympy.Expr, exact: sympy.Expr) -> bool:
    """Return whether `written` has a decimal, and is `exact` to all of its many digits."""
    decimals = written.atoms(sympy.Float)
    if not decimals or not exact.is_finite:
        return False
    value = _exact(written)
    error = abs((value - exact).evalf(_DIGITS))
    if error > 10**-_DECIMAL_PLACES / 2:
        return False
    shown = max((Decimal(str(abs(number))).normalize() for number in decimals), key=_digits)
    half_of_last_digit = Decimal("0.5").scaleb(shown.adjusted() + 1 - _digits(shown))
    is_long = _digits(shown) >= _SIGNIFICANT_DIGITS
    allowed = max(float(half_of_last_digit / shown) if is_long else 0, _FLOAT_ERROR)
    return bool(error <= allowed * abs(value.evalf(_DIGITS)))


def _digits(number: Decimal) -> int:
    return len(number.as_tuple().digits)
