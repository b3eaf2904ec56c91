"""What exported C needs on an AVR, such as an Arduino Uno: the functions that avr-libc lacks, and tables in flash."""

import re

MATH_INCLUDE = "\n#include <math.h>\n"
LARGE_TABLE = re.compile(r"^static const (?=[\w ]+\[\d\d+\] =)", re.MULTILINE)  # matches tables of ten entries or more
# Each body is C, accurate in the 32 bits that a double has there. A function may call those above it.
MISSING_FUNCTIONS = {
    "rint": """double whole = round(x);
    return fabs(whole - x) == 0.5 ? 2 * round(x / 2) : whole;""",
    "remainder": """double size = fabs(y), rest = fmod(fabs(x), 2 * size);
    if (rest > size / 2) rest -= rest - size >= size / 2 ? 2 * size : size;
    return signbit(x) ? -rest : rest;""",
    "exp2": """if (!(fabs(x) < 200)) return exp(x);
    return ldexp(exp((x - floor(x)) * 0.69314718), (int)floor(x));""",
    "log2": """int exponent;
    double fraction = frexp(x, &exponent);
    if (fraction < 0.75) fraction *= 2, exponent--;
    return exponent + log(fraction) * 1.44269504;""",
    "expm1": """double sum = 0;
    if (!(fabs(x) < 0.5)) return exp(x) - 1;
    for (int n = 9; n > 0; n--) sum = (sum + 1) * x / n;
    return sum;""",
    "log1p": """double sum = 1 + x;
    return sum == 1 || sum == INFINITY ? x : log(sum) * (x / (sum - 1));""",
    "asinh": """double size = fabs(x);
    return copysign(size > 1e4 ? log(size) + 0.69314718 : log1p(size + x * x / (1 + sqrt(1 + x * x))), x);""",
    "acosh": """if (x < 1) return NAN;
    return x > 1e4 ? log(x) + 0.69314718 : log1p(x - 1 + sqrt((x - 1) * (x + 1)));""",
    "atanh": """return copysign(log1p(2 * fabs(x) / (1 - fabs(x))) / 2, x);""",
    "erf": """double sum = 1; /* a series whose terms are all positive */
    if (fabs(x) > 4) return copysign(1, x);
    for (int n = 50; n > 0; n--) sum = 1 + sum * 2 * x * x / (2 * n + 1);
    sum *= 1.12837917 * x * exp(-x * x);
    return fabs(sum) > 1 ? copysign(1, x) : sum;""",
    "erfc": """double fraction = x; /* Laplace's continued fraction */
    if (!(x > 1)) return 1 - erf(x);
    for (int n = 50; n > 0; n--) fraction = x + n / (2 * fraction);
    return 0.56418958 * exp(-x * x) / fraction;""",
}


def for_avr(source: str) -> str:
    """Return the C source with the additions that it needs on an AVR. Other processors do not see them."""
    source, tables = LARGE_TABLE.subn("static const IN_FLASH ", source)
    supplied, callers = list[str](), source
    for name, body in reversed(MISSING_FUNCTIONS.items()):
        if re.search(rf"(?<![\w.]){name}f?\(", callers):
            supplied.insert(0, _function(name, body))
            callers += body
    if "HUGE_VAL" in source:
        supplied.insert(0, "#ifndef HUGE_VAL\n#define HUGE_VAL INFINITY\n#endif\n")
    additions = f"\n#ifdef __AVR__ /* what avr-libc lacks */\n{''.join(supplied)}#endif\n" if supplied else ""
    if tables:
        additions += (
            "\n#if defined(__AVR__) && !defined(__STRICT_ANSI__) && !defined(__cplusplus)\n"
            "#define IN_FLASH __flash\n#else\n#define IN_FLASH\n#endif\n"
        )
    return source.replace(MATH_INCLUDE, MATH_INCLUDE + additions, 1)


def _function(name: str, body: str) -> str:
    """Return the C definition of a missing function, with macros that send its double and float names to it."""
    parameters = "double x, double y" if name == "remainder" else "double x"
    renamed = "".join(f"#undef {each}\n#define {each} avr_{name}\n" for each in (name, f"{name}f"))
    return f"{renamed}static inline double {name}({parameters})\n{{\n    {body}\n}}\n"
