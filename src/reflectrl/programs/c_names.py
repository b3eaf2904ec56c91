"""Users' words as C identifiers and comments, which they cannot break out of."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable

MAX_NAME = 40
# Of C up to C23, of C++ (which may include the header), and what compilers and common headers define in lower case.
KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const constexpr
    continue decltype default delete do double else enum explicit export extern false float for friend goto if inline
    int long main mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    requires restrict return short signed sizeof static static_assert struct switch template this thread_local throw
    true try typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
    errno i386 linux math_errhandling mips powerpc signgam sparc sun unix
    cdecl complex far hyper imaginary interface interrupt near noreturn pascal small stderr stdin stdout
"""
MATH_FUNCTIONS = """
    abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp10 exp2 expm1 fabs fdim
    finite floor fma fmax fmin fmod fpclassify frexp gamma hypot ilogb isfinite isgreater isgreaterequal isinf isless
    islessequal islessgreater isnan isnormal isunordered j0 j1 jn ldexp lgamma llrint llround log log10 log1p log2 logb
    lrint lround modf nan nearbyint nextafter nexttoward pow remainder remquo rint round scalb scalbln scalbn signbit
    significand sin sincos sinh sqrt square tan tanh tgamma trunc y0 y1 yn
"""
MACROS = """
    DOMAIN EOF HUGE I INFINITY MAXFLOAT NAN NULL OVERFLOW PLOSS SING TLOSS UNDERFLOW
    ARDUINO AVR DEBUG ESP32 ESP8266 F_CPU MSP430 NDEBUG WIN32 WIN64
"""
RESERVED = {
    *KEYWORDS.split(),
    *MACROS.split(),
    *(name + end for name in MATH_FUNCTIONS.split() for end in ("", "f", "l")),
}
RESERVED_SHAPES = re.compile(
    r"(FP|FLT|DBL|LDBL|HUGE|MATH|avr)_\w*[^_]|M_([12]_\w*[^_]|E|PI\w*[^_]|PI|(LN|LOG|SQRT)\w*[^_])|\w*_t"
)


def identifier(words: str, fallback: str = "value") -> str:
    """ASCII letters, digits and single underscores, beginning with a letter."""
    plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain)[:MAX_NAME].strip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


class Names:
    """Hands out identifiers that differ from each other and from everything that C defines."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = RESERVED | set(taken)

    def new(self, words: str, fallback: str = "value") -> str:
        stem = identifier(words, fallback)
        name, number = stem + "_" * bool(stem in RESERVED or RESERVED_SHAPES.fullmatch(stem)), 1
        while name in self._taken:
            number += 1
            name = f"{stem}_{number}" + "_" * bool(RESERVED_SHAPES.fullmatch(f"{stem}_{number}"))
        self._taken.add(name)
        return name


def comment_lines(text: str) -> list[str]:
    """For the inside of /* */: without its delimiters, trigraphs, line splices or control characters."""
    lines = []
    for line in text.split("\n"):
        visible = "".join(character if character.isprintable() else " " for character in line.expandtabs(4))
        safe = re.sub(r"(?<=/)(?=\*)|(?<=\*)(?=/)|(?<=\?)(?=\?)", " ", visible)
        lines += textwrap.wrap(safe, 116, subsequent_indent="    ") or [""]
    return [line + " ." * line.endswith("\\") for line in lines]
