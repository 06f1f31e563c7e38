"""Find the final answer in a completion or a worked solution, without cutting into it."""

import re
from dataclasses import dataclass

from rlmesh.rewards.math_words import (
    CHANGES_NEXT,
    CHANGES_PREVIOUS,
    QUALIFIER,
    SCALES,
    is_word,
    known_unit,
)

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:(?P<brace>\{)|(?P<bare>[^\s$]+))")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_ANNOUNCEMENT = re.compile(
    r"(?:####(?=.*\s*\Z)|^A:|\banswer\b[*\"\s]*[:=]|\banswer\b[^.\n\d$\\]{0,40}?\b(?:is|be)\b"
    r"|^[#* ]*(?:final )?answer[* ]*$|答案[是为]?)[*:\uff1a\s]*",
    re.IGNORECASE | re.MULTILINE,
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # GSM8K's
_BOLD = re.compile(r"(?<![\w)}])\*\*(?=\S)(.{1,200}?)\*\*")
_SCALE = re.compile(rf"\b(?:{'|'.join(SCALES)})\b")
_DELIMITED = (
    r"\$\$(?s:.+?)\$\$|\\\[(?s:.+?)\\\]|\\\(.+?\\\)|(?<![\\\d])\$[^\s$][^$\n]*(?<![\s\\])\$(?!\d)"
    r"|\$\w\$|\\begin\{(?s:.+?)\\end\{\w+\}"
)
_SENTENCE_END = r"\n|[.?](?=[\s*]|$)|[\u3002\uff0c]"
_TOKEN = re.compile(
    rf"(?P<latex>{_DELIMITED}|\\(?:text|math|mbox)\w*\{{[^{{}}]*\}}|\\[A-Za-z]+)"
    rf"|(?P<end>{_SENTENCE_END})"
    r"|(?P<pause>:(?=\s|\*)|(?<=[\d$]) (?=\()|</?[a-z]+>|<\|\w+\|>|\b[aAI](?= [a-z]{2}| \$?\d)"
    r"|[\u00e0-\u00f6\u00f8-\u024f\u0400-\u1fff\u2600-\u27bf\u2e80-\U0010ffff]+)"  # other scripts
    r"|(?P<letters>(?<![\w^{])[A-Za-z]+(?:['\u2019][a-z]+)?(?![\w^]))"
)
_PART_OF_A_FORMULA = {"and", "or", "percent", "infinity", *SCALES}
_LOOSE_ENDS = re.compile(r"^(?:[\s,;*=)\]\"`]|- |and\b|or\b)+|(?:[\s,;*=/(\[\"`!-]|\band|\bor)+$")
_OPENING_CLAUSE = re.compile(r"\b(?:[Ii]n|[Oo]n|[Aa]fter|[Bb]y|[Aa]t|[Ff]or) (?:[a-z]+ )?\d+, ")


@dataclass(frozen=True)
class _Span:
    text: str
    start: int
    end: int


def final_answers(completion: str) -> list[str]:
    """Return the ways to read a completion's last answer, each of which is whole.

    It is in the last <answer> tags or the last box, or else after "Answer:" or the like, or else
    it is the last formula. "4 million" is also 4, which answers "How many millions?".
    """
    answers = _last_answer(_BOLD.sub(r"\1", _CALCULATOR_NOTE.sub("", completion)))
    return [*answers, *(_SCALE.sub("", answer) for answer in answers)]


def _last_answer(text: str) -> list[str]:
    tags = [tag for tag in _TAGGED.finditer(text) if tag[1].strip()]
    if tags and not _boxes(text[tags[-1].end() :]):
        text = tags[-1][1]
        if not (_BOX.search(text) or _ANNOUNCEMENT.search(text)):
            formulas = _formulas(text)
            is_one_result = len(formulas) == 1 or (formulas and "=" in formulas[-1].text)
            return [text, formulas[-1].text] if is_one_result else [text]
    if boxes := _boxes(text):
        after = text[boxes[-1].end :]
        correction = re.search(r"(?i)final answer is:?(.*\d.*)", after)
        if correction and (formulas := _formulas(correction[1])):
            return [formulas[0].text]
        return [_last_boxes(text, boxes, across_words) for across_words in (False, True)]
    if _BOX.search(text.replace(r"\boxed{}", "")):  # it was cut off inside its box
        return []
    announced = _announced(text)
    if formulas := _formulas(announced):
        offers_another = len(formulas) > 1 and " or " in announced[: formulas[1].start]
        if offers_another or _is_changed_by_words(announced, formulas[0]):
            return [announced]
        return [announced, formulas[0].text]
    if re.fullmatch(r"\W*\w+\W*", announced):  # a word or a choice, whatever numbers came before
        return [announced]
    last = _formulas(_OPENING_CLAUSE.sub("", text))[-1:]
    return [announced or text, *(formula.text for formula in last)]


def _is_changed_by_words(text: str, formula: _Span) -> bool:
    """Say whether the words beside a formula give it another value, as in "less than 5"."""
    before, _, after = text.partition(formula.text)
    return bool(CHANGES_NEXT.search(before) or CHANGES_PREVIOUS.match(after))


def marked_answer(solution: str) -> str:
    """Return what a gold answer marks as its result, or all of it if it marks nothing."""
    text = _CALCULATOR_NOTE.sub("", solution).rpartition("####")[2]
    if tags := _TAGGED.findall(text):
        text = tags[-1]
    if boxes := _boxes(text):
        return _last_boxes(text, boxes, across_words=True)
    return _announced(text) or text.strip()


def concluding_formula(solution: str) -> str | None:
    """Return the result in a solution's last sentence, if that sentence plainly states one."""
    sentence = re.split(r"\n|(?<=[.?])\s+(?=[A-Z])", solution.strip())[-1]
    formulas = _formulas(sentence)
    if not formulas:
        return None
    last = formulas[-1]
    after = sentence[last.end :]
    working, equals, result = sentence[: last.end].rpartition("=")
    is_computed = re.search(r"\d.*[-+*/x\u2212\u2013\u00d7÷].*\d", working.rpartition("=")[2])
    has_variables = re.search(r"\d[a-z]\b(?! ?\d)|[-+] ?[a-z]\b|\b[a-z]\^", last.text)
    if equals and is_computed and not has_variables and len(_formulas(result)) == 1:
        return _formulas(result)[0].text
    is_solved_for = re.fullmatch(r"[a-zA-Z] ?=[^=]+", last.text) and "\n" in solution.strip()
    is_only_result = len(formulas) == 1 or (is_solved_for and sentence.count("=") == 1)
    is_in_a_sentence = re.match(r"[A-Z][a-z]*[:,]? ", sentence) or sentence != solution.strip()
    is_qualified = QUALIFIER.search(sentence) or QUALIFIER.search(after)
    return last.text if is_only_result and is_in_a_sentence and not is_qualified else None


def _boxes(text: str) -> list[_Span]:
    """Return the boxes that are closed and not empty. Of nested ones, the innermost counts."""
    boxes = []
    for box in _BOX.finditer(text):
        if box["bare"]:
            boxes.append(_Span(box["bare"], box.start(), box.end()))
            continue
        depth = 1
        for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                content = text[box.end() : brace.start()]
                if content.strip() and not _BOX.search(content):
                    boxes.append(_Span(content, box.start(), brace.end()))
                break
    return boxes


def _last_boxes(text: str, boxes: list[_Span], across_words: bool) -> str:
    """Return the last box, as a list with those that a comma, "and" or "or" joins to it."""
    joined = [boxes[-1]]
    for box in reversed(boxes[:-1]):
        gap = re.sub(r"\\[A-Za-z]+", " ", text[box.end : joined[0].start])
        has_words = any(w not in ("and", "or") for w in re.findall(r"[A-Za-z]{2,}", gap))
        is_listed = re.search(r"[,;]|\b(?:and|or)\b", gap) or not gap.strip(" $")
        is_one_sentence = len(gap) < 70 and not re.search(r"\.\s", gap)
        if not (is_listed and is_one_sentence) or (has_words and not across_words):
            break
        joined.insert(0, box)
    return " , ".join(dict.fromkeys(box.text.strip() for box in joined))


def _announced(text: str) -> str:
    """Return the rest of the sentence after the last "Answer:" or the like, or else ""."""
    announcements = list(_ANNOUNCEMENT.finditer(text))
    if not announcements:
        return ""
    rest = text[announcements[-1].end() :]
    ends = (token.start() for token in _TOKEN.finditer(rest) if token["end"])
    end = next(ends, len(rest))
    heads_a_solution = "\n" in announcements[-1][0] and re.match(r"[A-Z][a-z]+,? ", rest)
    return "" if heads_a_solution and _formulas(rest[end:]) else rest[:end].strip(" *")


def _formulas(text: str) -> list[_Span]:
    """Return the stretches between words that hold a digit or LaTeX."""
    spans = []
    start = 0
    for token in _TOKEN.finditer(text):
        follows_number = re.fullmatch(r"\d ", text[max(token.start() - 2, 0) : token.start()])
        if token["latex"] or (token["letters"] and not _is_prose(token[0], bool(follows_number))):
            continue
        spans.append(_Span(text[start : token.start()], start, token.start()))
        start = token.end()
    spans.append(_Span(text[start:], start, len(text)))
    return [
        _Span(_trimmed(span.text), span.start, span.end)
        for span in spans
        if re.search(rf"\d|{_DELIMITED}|\\[A-Za-z]", span.text)
    ]


def _is_prose(letters: str, follows_number: bool) -> bool:
    if letters in _PART_OF_A_FORMULA:
        return False
    is_unit = follows_number and len(letters) > 1 and (letters == "sq" or known_unit(letters))
    return bool(is_word(letters) or is_unit or not letters.isalpha())


def _trimmed(formula: str) -> str:
    if "{" not in formula:
        formula = formula.replace("}", "")  # which ends a JSON object
    formula = _LOOSE_ENDS.sub("", formula)
    opened = formula.count("(") + formula.count("[")
    closed = formula.count(")") + formula.count("]")
    if opened > closed:
        return formula.removeprefix("(")
    return formula.removesuffix(")") if closed > opened else formula
