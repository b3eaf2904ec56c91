"""A number with its unit, such as `5 dollars`, whose letters math-verify would take for variables."""

import re
from dataclasses import dataclass

MAX_CHARACTERS = 200
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SPELLINGS = {
    "$": "dollar usd", "€": "euro eur", "£": "pound gbp lb", "m": "meter metre", "km": "kilometer kilometre",
    "cm": "centimeter centimetre", "g": "gram", "kg": "kilogram", "l": "liter litre", "s": "second sec",
    "min": "minute", "h": "hour hr", "ft": "foot feet", "/": "per",
}  # fmt: skip
_SYMBOLS = {
    word + plural: symbol for symbol, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")
}
_QUANTITY = re.compile(
    r"(?P<sign>[-\u2212]?)(?P<currency>[$€£¥₹]?) ?"
    r"(?P<number>[-\u2212]?(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d{1,3}|/\d+)?)"
    rf"(?: (?P<scale>{'|'.join(SCALES)})\b)?(?P<percent> ?(?:%|per ?cent\b))?(?: (?P<unit>(?:[^\W\d]|[$€£¥₹°]).*?))?\.?"
)
_UNIT = re.compile(r"(?:[^\W\d]|[ $€£¥₹°/'.-]|\^\{?-?\d\}?)*")
# Words after which the number is no longer the whole answer: hedges, more arithmetic, dates and variables.
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|and|to|not|no|but|maybe|than|least|most|below|plus|minus|negative|point|factorial"
    r"|pi|π|sqrt|root|sin|cos|tan|log|ln|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths?"
    rf"|one|two|three|four|five|six|seven|eight|nine|ten|(?:{'|'.join(SCALES)})(?:th)?s?|bn|lakh|crore"
    r"|january|february|march|april|may|june|july|august|september|october|november|december"
    r"|(?-i:[b-eiknprtx-zM]|[a-cx-z]{2}))\b|^(?:squared|cubed|(?-i:a)$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Quantity:
    number: str  # as LaTeX
    unit: tuple[str, ...]
    is_exact: bool  # False for `5 or 6` and `5 squared`

    def agrees_in_unit(self, other: "Quantity") -> bool:
        """No unit is converted, and a bare number agrees with any."""
        return not (self.unit and other.unit) or self.unit == other.unit


def read_quantity(text: str) -> Quantity | None:
    """The quantity that is all of `text`, or all of its last box."""
    text = re.sub(r"\\(?:text\w*|mathrm)\{([^{}]*)\}", r" \1", text)
    if boxed := re.fullmatch(r".*\\boxed\{([^{}]*)\}[\s$.\\\])]*", text, re.DOTALL):
        text = boxed[1]
    text = " ".join(re.sub(r"\\(?=[$%])", "", re.sub(r"\\[ ,;]", " ", text)).split())
    found = _QUANTITY.fullmatch(text) if len(text) <= MAX_CHARACTERS else None
    if not found:
        return None
    number = found["sign"] + re.sub(r"[, ]", "", found["number"])
    if found["scale"]:
        number += rf" \times {SCALES[found['scale']]}"
    if found["percent"]:
        number += r"\%"
    unit = found["unit"] or ""
    words = re.findall(r"\w+|[$€£¥₹/]", f"{found['currency']} {unit}".casefold())
    symbols = tuple(dict.fromkeys(_SYMBOLS.get(word) or word[:1] + word[1:].removesuffix("s") for word in words))
    return Quantity(number, symbols, bool(_UNIT.fullmatch(unit)) and not _CHANGES_THE_VALUE.search(unit))
