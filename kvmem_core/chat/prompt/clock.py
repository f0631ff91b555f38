"""Finds a running clock in a system prompt, such as "Current time: 2031-03-14 09:26".

A clock is a short line that shows the present date and time, and is labelled as the present or
not labelled at all. A log entry, a record or an appointment has other words or numbers beside it.
"""

import collections
import functools
import itertools
import re
from datetime import datetime, timedelta

_LONGEST_LINE = 200
_MOST_TIMED_LINES = 200  # a text with more is a log or a timetable
_TOLERANCE = timedelta(minutes=5)
# Every offset from UTC that is in use, in hours.
_ZONES = (
    *range(-12, 15),
    -9.5,
    -3.5,
    -2.5,
    3.5,
    4.5,
    5.5,
    5.75,
    6.5,
    8.75,
    9.5,
    10.5,
    12.75,
    13.75,
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_SHORT_TIMED_LINE = re.compile(rf"^(?=.{{1,{_LONGEST_LINE}}}$).*\d[:h时時]\d\d.*", re.MULTILINE)
# The full stop of "Dec." or "a.m." ends no sentence.
_SENTENCE = re.compile(r"\S.*?(?:(?<=[a-z]{4}|.[ :\d]\d\d)[.!?](?= +[A-Z])|(?=\s*$))")
_TIME = re.compile(
    r"(?<!\d)(?P<hour>\d\d?)[:h时時](?P<minute>\d\d)(?:[:分]\d\d(?:[.,]\d+)?)?(?!\d)"
    r"(?:\s*(?P<half>[ap])\.?m\b)?",
    re.IGNORECASE,
)
_OFFSET = re.compile(
    r"(?:^\s*(?:[A-Z]{3,5})?|UTC|GMT)\s?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?\b"
)
_UTC = re.compile(r"\b(?:UTC|GMT|Z)\b")
_ZONE_NAME = re.compile(r"[A-Z][a-z]+/[\w/]+|\b[A-Z]{1,4}T\b")
_WORD = re.compile(r"[^\W\d_]+")

_SAYS_NOW = re.compile(
    r"\b(?:(?:current|today's|system|local) (?:\w+ ){0,2}(?:date|time|clock)\w*|now|today is|it is"
    r"|it's|currently|aktuelle\w*|actuelles?|actual(?:es)?|atual)\b|(?:当前|现在|現在|현재) ?\w*",
    re.IGNORECASE,
)
_NEUTRAL_WORD = re.compile(
    r"date|time|datetime|clock|today|server|iso|format|zone|timezone|utc|the|is|and|at|on|of|in|t|z|st|nd|rd|th"
    rf"|(?:mon|tue|wed|thu|fri|sat|sun)(?:[a-z]*day)?|(?:{'|'.join(_MONTHS)})(?:[a-z]*[ryehlt])?"
)


def find_clocks(text: str, now: datetime) -> list[tuple[int, int]]:
    """Return the start and end of each clock in a text. `now` is in UTC."""
    clocks = []
    for candidates in timed_lines(text):
        spans = [found.span() for found in candidates if _tells_the_time(found[0], now)]
        clocks += spans[:1]
    return clocks


@functools.lru_cache(16)  # an agent sends the same system prompt with every turn
def timed_lines(text: str) -> list[list[re.Match[str]]]:
    """Return each line that may be a clock: its sentences, and then all of it.

    An instruction on the same line stays where it is, if the clock is a sentence of its own.
    """
    lines = list(itertools.islice(_SHORT_TIMED_LINE.finditer(text), _MOST_TIMED_LINES))
    # Lines that differ only in their numbers are entries of a list.
    shapes = collections.Counter(_shape(line[0]) for line in lines)
    unique = [line for line in lines if shapes[_shape(line[0])] == 1]
    return [[*_SENTENCE.finditer(text, *line.span()), line] for line in unique]


def _shape(line: str) -> str:
    return re.sub(r"\d+", "0", line)


def _tells_the_time(sentence: str, now: datetime) -> bool:
    time = _TIME.search(sentence)
    if time is None:
        return False
    before = sentence[: time.start()]
    after = sentence[time.end() :]
    zones: tuple[float, ...] = (0,) if _UTC.search(f"{before} {after}") else _ZONES
    if offset := _OFFSET.search(after):
        hours = int(offset["hours"]) + int(offset["minutes"] or 0) / 60
        zones = (-hours if offset["sign"] == "-" else hours,)
        after = f"{after[: offset.start()]} {after[offset.end() :]}"
    if not _labelled_as_a_clock(before, after):
        return False
    hour = int(time["hour"])
    if time["half"]:
        hour = hour % 12 + (12 if time["half"] in "pP" else 0)
    since_midnight = timedelta(hours=hour, minutes=int(time["minute"]))
    for zone in zones:
        # If the clock is right in this zone, this moment is close to the start of its day.
        start = now + timedelta(hours=zone) - since_midnight + _TOLERANCE
        gap = start - start.replace(hour=0, minute=0, second=0, microsecond=0)
        if gap <= 2 * _TOLERANCE + timedelta(minutes=1) and _names_day(f"{before} {after}", start):
            return True
    return False


def _labelled_as_a_clock(before: str, after: str) -> bool:
    label = re.split(r"\d", before)[0].replace("_", " ")
    *earlier, last = _SAYS_NOW.split(label)
    if earlier and all(word[0].isupper() or _is_neutral(word) for word in _WORD.findall(last)):
        return True  # the capitals are for a place, as in "Current time in Oslo"
    words = _WORD.findall(_ZONE_NAME.sub("", f"{before} {after}"))
    return all(map(_is_neutral, words))


def _is_neutral(word: str) -> bool:
    return bool(_NEUTRAL_WORD.fullmatch(word.lower()))


def _names_day(text: str, day: datetime) -> bool:
    """Whether the text has this day and month, in any order, and no other number but the year."""
    numbers = sorted(int(digits) for digits in re.findall(r"\d+", text))
    spellings = [[day.day, day.month]]
    if re.search(rf"\b{_MONTHS[day.month - 1]}", text, re.IGNORECASE):
        spellings.append([day.day])
    years: list[list[int]] = [[day.year], [day.year % 100], []]
    return any(numbers == sorted(spelling + year) for spelling in spellings for year in years)
