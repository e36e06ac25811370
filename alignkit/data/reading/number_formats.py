"""The text that a spreadsheet shows for a number or a date under a number format, in an English locale.

openpyxl reads a cell's format code, such as `0.0%` or `d mmm yyyy`, but does not apply it. The common codes are applied
here. For the others, such as fractions, conditions and dates that depend on the reader's locale, the result is None.
"""

import re
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal

#: Spreadsheets keep this many significant digits, so that 0.1 + 0.2 shows as 0.3.
SIGNIFICANT_DIGITS = 15

#: The built-in short dates, which show in the order that the reader's system prefers.
_LOCALE_DATES = ("mm-dd-yy", "m/d/yy h:mm")
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

_LITERAL = r""""[^"]*"|[\\_*].|\[[^\]]*\]"""
_SECTION = re.compile(rf"(?:^|;)((?:{_LITERAL}|[^;])*)")
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|General|[#0?.][#0?,.]*(?:E\+0+)?|.", re.IGNORECASE)
_DATE_TOKEN = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.IGNORECASE)
_DIGITS = re.compile(r"(?P<whole>(?:[#0,]*[#0])?)(?:\.(?P<decimals>0*#*))?(?:E\+(?P<exponent>0+))?|\?+")
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color\d+)\]", re.IGNORECASE)
_CURRENCY_AND_LOCALE = re.compile(r"\[\$([^\]-]*)(?:-([\w-]+))?\]")


class _Unsupported(Exception):
    """The format has a part that is not applied here."""


def shown_text(value: object, code: str) -> str | None:
    """The text of `value` under the format `code`, or None if that cannot be told."""
    try:
        if isinstance(value, date | time) and code not in _LOCALE_DATES:
            return _date_text(value, _SECTION.findall(code)[0]).strip()
        if isinstance(value, int | float):
            return _number_text(value, _SECTION.findall(code)).strip()
    except (_Unsupported, ArithmeticError):
        pass
    return None


def _number_text(value: float, sections: list[str]) -> str:
    """The sections are the formats of positive numbers, negative numbers and zero."""
    sign = ""
    if value < 0 and len(sections) > 1 and sections[1] != "@":
        section = sections[1]
    elif value == 0 and len(sections) > 2:
        section = sections[2]
    else:
        section = sections[0]
        sign = "-" if value < 0 else ""
    tokens = _NUMBER_TOKEN.findall(section)
    magnitude = Decimal(f"{abs(value):.{SIGNIFICANT_DIGITS}g}") * 100 ** tokens.count("%")
    positions = [index for index, token in enumerate(tokens) if token[0] in "#0?." or token.lower() == "general"]
    if len(positions) > 1:  # as in a telephone number or a fraction
        raise _Unsupported
    pieces = [
        _digits(magnitude, token) if index in positions else _literal(token) for index, token in enumerate(tokens)
    ]
    return sign + "".join(pieces).strip()


def _digits(magnitude: Decimal, pattern: str) -> str:
    """Fill a pattern such as `#,##0.00` or `0.0E+00` with a number that is not negative."""
    if pattern.lower() == "general":
        return f"{magnitude:f}"
    parts = _DIGITS.fullmatch(pattern)
    if parts is None or (pattern.startswith("?") and magnitude):
        raise _Unsupported
    if pattern.startswith("?"):  # the padding behind the dash that accounting formats show for zero
        return ""
    decimals = parts["decimals"] or ""
    if parts["exponent"]:
        if parts["whole"] != "0":
            raise _Unsupported
        magnitude = Context(prec=len(decimals) + 1, rounding=ROUND_HALF_UP).plus(magnitude)
        exponent = magnitude.adjusted() if magnitude else 0
        mantissa = _digits(magnitude.scaleb(-exponent), pattern.partition("E")[0])
        return f"{mantissa}E{exponent:+0{len(parts['exponent']) + 1}d}"
    rounded = magnitude.quantize(Decimal(1).scaleb(-len(decimals)), rounding=ROUND_HALF_UP)
    whole, _, fraction = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(parts["whole"].count("0"))
    if "," in parts["whole"]:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    if parts["decimals"] is None:
        return whole
    return f"{whole}.{fraction.rstrip('0').ljust(decimals.count('0'), '0')}"


def _date_text(value: date | time, section: str) -> str:
    for _, locale in _CURRENCY_AND_LOCALE.findall(section):
        is_english = locale.endswith("09") or locale.startswith("en")
        if not is_english:
            raise _Unsupported
    fields = _date_fields(value, twelve_hours="am/pm" in section.lower())
    tokens = _DATE_TOKEN.findall(section)
    positions = [index for index, token in enumerate(tokens) if token.lower() in fields]
    # `m` is the month, except after hours or before seconds.
    letters = " " + "".join(tokens[index][0].lower() for index in positions) + " "
    pieces = [token if index in positions else _literal(token) for index, token in enumerate(tokens)]
    for order, index in enumerate(positions, start=1):
        name = tokens[index].lower()
        if name in ("m", "mm") and (letters[order - 1] == "h" or letters[order + 1] == "s"):
            name += " as minutes"
        elif isinstance(value, time) and name[0] in "ymd":
            raise _Unsupported
        pieces[index] = fields[name]
    return "".join(pieces)


def _date_fields(value: date | time, twelve_hours: bool) -> dict[str, str]:
    if isinstance(value, datetime):
        moment = value
    elif isinstance(value, date):
        moment = datetime.combine(value, time.min)
    else:
        moment = datetime.combine(date.min, value)
    hour = (moment.hour % 12 or 12) if twelve_hours else moment.hour
    month = _MONTHS[moment.month - 1]
    weekday = _WEEKDAYS[moment.weekday()]
    return {
        **{"yy": f"{moment.year % 100:02}", "yyyy": str(moment.year)},
        **{"m": str(moment.month), "mm": f"{moment.month:02}", "mmm": month[:3], "mmmm": month},
        **{"d": str(moment.day), "dd": f"{moment.day:02}", "ddd": weekday[:3], "dddd": weekday},
        **{"h": str(hour), "hh": f"{hour:02}", "am/pm": "AM" if moment.hour < 12 else "PM"},
        **{"m as minutes": str(moment.minute), "mm as minutes": f"{moment.minute:02}"},
        **{"s": str(moment.second), "ss": f"{moment.second:02}"},
    }


def _literal(token: str) -> str:
    """What a part of a format shows that stands for no digit."""
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    if token[0] in "_*" or _COLOUR.fullmatch(token):  # padding and colours are no text
        return ""
    if currency := _CURRENCY_AND_LOCALE.fullmatch(token):
        return currency[1]
    if token[0] in "[@#?" or (token.isascii() and token.isalnum()):
        raise _Unsupported
    return token
