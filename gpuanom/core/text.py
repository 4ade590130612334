"""Numbers and users' text, formatted for people."""

import math
import re

VALUE_DIGITS = 6
# Control characters, the marks that reorder text, and the surrogates in a file name that is not UTF-8.
_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str, but: str = "") -> str:
    """`text` with characters that hide or disturb others spelled out, as in ``\\n``."""
    return _UNSEEN.sub(lambda match: match[0] if match[0] in but else ascii(match[0])[1:-1], text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float, digits: int = VALUE_DIGITS) -> str:
    """Write `value` to `digits` significant digits, but keep every digit before the decimal point."""
    text = "%.*g" % (digits, value + 0.0)  # noqa: UP031  # twice as fast as a nested format
    if "e+" in text and abs(value) < 1e15:
        return f"{value:.0f}"
    return "+inf" if text == "inf" else text


def percent(share: float) -> str:
    return f"{100 * share:.1f}%" if 0.99 < share < 0.9995 else f"{number(100 * share, 2)}%"


def digits_between(low: float, high: float) -> int:
    """Enough digits to tell apart the values of a narrow range far from zero, such as a city's latitudes."""
    half_width = high / 2 - low / 2
    if not half_width:
        return VALUE_DIGITS
    return min(17, 3 + max(0, int(math.log10(max(-low, high) / half_width / 2))))
