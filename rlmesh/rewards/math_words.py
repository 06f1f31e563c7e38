"""The English that surrounds mathematics: which letters are a word, and what some words mean."""

import re
from string import ascii_lowercase

FUNCTIONS = "sqrt|pi|ln|log|exp|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?"
GREEK = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|omega"
SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
NUMBERS = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve",
)  # fmt: skip

_MONTH = (
    "(?-i:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    "|Sep(?:t|tember)?|Oct(?:ober)?|(?:Nov|Dec)(?:ember)?)"
)

# A number beside one of these is not the whole answer.
QUALIFIER = re.compile(
    r"\b(?:not|no|never|than|least|most|between|except|unless|if|when|where|otherwise|all \w+|any"
    r"|over|under|above|below|up to|plus|minus|negative|twice|half|halves|thirds?|quarters? of"
    r"|fourths?|fifths?|tenths?|hundredths?|root|multiples?|powers?|factorial|mod|modulo"
    r"|odd|even|divisible)\b|^\s*(?:squared|cubed)\b|[百千万亿]"
    rf"|^\s*(?:of )?{_MONTH}\b|\b{_MONTH}\.? \d",
    re.IGNORECASE,
)
# In a completion's prose, only the words right beside a number are taken to change it.
CHANGES_NEXT = re.compile(r"\b(?:not|than|negative|twice|root of)\s*$", re.IGNORECASE)
CHANGES_PREVIOUS = re.compile(r"\s*(?:squared|cubed|factorial|and a half)\b", re.IGNORECASE)

_SHORT_WORDS = re.compile(r"a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|my|o[fhknr]|u[ps]", re.IGNORECASE)

# Each entry spells one unit. Two answers in different ones are different answers.
_UNITS = (
    "mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "m|met(?:er|re)s?",
    "km|kilomet(?:er|re)s?", "nm|nanomet(?:er|re)s?", "in|inch|inches", "ft|foot|feet",
    "yds?|yards?", "mi|miles?|mph", "mg|milligrams?", "g|grams?", "kg|kilograms?",
    "lbs?|pounds?", "oz|ounces?", "ml|millilit(?:er|re)s?", "l|lit(?:er|re)s?", "gal|gallons?",
    "s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?",
    "yrs?|years?", "deg|degrees?", "rad|radians?", "usd|dollars?", "euros?", "cents?", "am", "pm",
    "hz|hertz", "khz", "mhz", "ev", "kev", "mev", "joules?", "kj", "kcal", "kw", "kwh",
    "kb", "mb", "gb", "north", "south", "east",
    "west", "increase", "decrease",
)  # fmt: skip


def known_unit(letters: str) -> str | None:
    """Return one name for all spellings of a unit, or None if the letters spell no known one."""
    return next((unit for unit in _UNITS if re.fullmatch(unit, letters, re.IGNORECASE)), None)


def is_word(letters: str) -> bool:
    """Tell a word, such as "eggs", from a function or a product of variables, such as "abc"."""
    if len(letters) < 3:
        return _SHORT_WORDS.fullmatch(letters) is not None
    has_vowel = re.search(r"[aeiou]|[^x]y$", letters, re.IGNORECASE) is not None
    are_neighbours = "".join(sorted(letters.lower())) in ascii_lowercase
    return has_vowel and not are_neighbours and not re.fullmatch(FUNCTIONS, letters)
