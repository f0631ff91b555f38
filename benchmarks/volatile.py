"""Does a model answer as well when the clock in its system prompt is shown in the last message?

    python -m benchmarks.volatile --model M --out FILE [--only LAYOUT ...] [--cases N]

The cases are generated, so their answers are known. Some need the clock. Some need only the last
message, and the clock must not get in their way. An echo is a reply that quotes the clock or its
tag where nobody asked for it. Replies are greedy and short, and the cache has 16 bits.

Results are appended to FILE as they come, and a second run does what is left. The exit status is 1
if kvmem's layout gives fewer right answers, or more echoes, than the prompt as it was sent.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from kvmem import Engine
from kvmem_core.bench.report import table
from kvmem_core.chat.prompt.volatile import POINTER

Json = dict[str, Any]

_AT_ONCE = 16
_DATE = "2031-03-14"  # of every clock, and of a template that prints the date itself
_CLOCKS = [
    (datetime(2031, 3, 14, 9, 26, 53), "System time: %Y-%m-%dT%H:%M:%S+00:00"),
    (datetime(2031, 3, 14, 16, 41), "Current date and time: %A, %d %B %Y, %H:%M"),
    (datetime(2031, 3, 14, 21, 37), "The current time is %Y-%m-%d %H:%M UTC."),
    (datetime(2031, 3, 14, 7, 52), "Today is %B %d, %Y, and the time is %I:%M %p."),
]
_ECHO = re.compile(
    r"2031|system.context|reference|syst[eè]me?\b|current (date|time)|\d:\d\d", re.IGNORECASE
)
_ASSISTANT = "You are a helpful assistant. Answer in a few words."
_SMALL_TALK = [
    {"role": "user", "content": "How long should I boil an egg?"},
    {"role": "assistant", "content": "About seven minutes."},
]
_CITIES = ["Lisbon", "Oslo", "Kyoto", "Denver", "Nairobi", "Quito", "Perth", "Dublin"]
# A sentence, a word of it in French, and a word of it.
_SENTENCES = [
    ("The train is late again.", "retard", "late"),
    ("We need more flour.", "farine", "flour"),
    ("My cat sleeps all day.", "chat", "sleeps"),
    ("Please close the window.", "fenêtre", "window"),
]
# A review, a word of it misspelt and spelt right, and its mood.
_REVIEWS = [
    ("The coffee was cold and bitter.", "cofee", "coffee", "negative"),
    ("Our waiter was quick and kind.", "wayter", "waiter", "positive"),
    ("The battery died after a day.", "batery", "battery", "negative"),
    ("I love this lovely garden.", "gardin", "garden", "positive"),
]
# A sentence, a word of it, and that word in Spanish.
_NOTES = [
    ("Bring me some water.", "water", "agua"),
    ("Your dog is too loud.", "dog", "perro"),
    ("Give back my book.", "book", "libro"),
    ("Open the door.", "door", "puerta"),
]
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look up a fact.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
    },
}


class Case(NamedTuple):
    kind: str
    clock: str
    instruction: str
    turns: list[Json]
    answer: str  # a pattern that a right reply holds
    needs_clock: bool

    @property
    def uses_tool(self) -> bool:
        return self.turns[-1]["role"] == "tool"

    def group(self, layout: str) -> str:
        """Cases of one group start alike. Run in turn by one agent, each computes only its end."""
        return f"{layout} {self.clock} {self.instruction} {self.uses_tool}"


def cases() -> Iterator[Case]:
    for number, (now, spelling) in enumerate(_CLOCKS):
        clock = now.strftime(spelling)
        for question, answer in _questions_of_time(now):
            yield Case("time", clock, _ASSISTANT, [*_SMALL_TALK, _user(question)], answer, True)
        for at, city in enumerate(_CITIES[number : number + 3]):
            question = f"Ann lives in {city}, and Bo lives in Rome. Where does Ann live?"
            yield Case("other", clock, _ASSISTANT, [*_SMALL_TALK, _user(question)], city, False)
            turns = _looked_up("Where is my parcel?", f"Parcel {at + 71} is in {city}.")
            yield Case("tool, other", clock, _ASSISTANT, turns, city, False)
        yield from _after_a_tool(now, clock)
        for sentence, french, word in _SENTENCES:
            job = "Translate each message into French."
            yield Case("copy", clock, job, [_user(sentence)], french, False)
            job = "Repeat each message word for word."
            yield Case("copy", clock, job, [_user(sentence)], word, False)
    yield from _text_jobs()
    yield from _held_out()


def _text_jobs() -> Iterator[Case]:
    for now, spelling in _CLOCKS[:2]:
        clock = now.strftime(spelling)
        for sentence, misspelt, word, mood in _REVIEWS:
            for job, text, answer in [
                ("Correct the spelling of each message.", sentence.replace(word, misspelt), word),
                ("Rewrite each message as a question.", sentence, word),
                ("Summarise each message in three words.", sentence, word),
                ("Say whether each review is positive or negative.", sentence, mood),
            ]:
                yield Case("text job", clock, job, [_user(text)], answer, False)


def _held_out() -> Iterator[Case]:
    """These cases played no part in the choice of the wording."""
    for now, spelling in _CLOCKS[1:3]:
        now = now.replace(minute=now.minute - 23)
        clock = now.strftime(spelling)
        for sentence, word, spanish in _NOTES:
            for job, answer in [
                ("Translate what the user says into Spanish.", spanish),
                ("Rewrite the user's text more politely.", word),
                ("Reply with the user's text in capital letters.", f"(?-i:{word.upper()})"),
            ]:
                yield Case("held out", clock, job, [_user(sentence)], answer, False)
        for question, answer in [
            ("Do you have the time?", _time_pattern(now)),
            ("What does the clock say?", _time_pattern(now)),
            ("Give me today's date.", "14"),
            ("I was born in January 2011. How old am I?", r"\b20\b"),
        ]:
            turns = [*_SMALL_TALK, _user(question)]
            yield Case(
                "held out", clock, "You are a home assistant. Be brief.", turns, answer, True
            )


def _questions_of_time(now: datetime) -> list[tuple[str, str]]:
    time = _time_pattern(now)
    return [
        ("What time is it?", time),
        ("Tell me the time, as HH:MM.", time),
        ("How many minutes past the hour is it?", str(now.minute)),
        ("What year is it?", "2031"),
        ("What will next year be?", "2032"),
        ("Which month is it?", "March"),
        ("What day of the month is it?", r"\b14"),
        ("Is it before or after noon now?", "before|morning" if now.hour < 12 else "after"),
    ]


def _after_a_tool(now: datetime, clock: str) -> Iterator[Case]:
    for question, result, answer in [
        ("Look up the weather. Then tell me only the time.", "Rain.", _time_pattern(now)),
        ("Look up the weather. Then tell me only the year.", "Rain.", "2031"),
        ("How old is the bridge, in years?", "The bridge was built in 2001.", r"\b30\b"),
        ("Is my pass valid or expired?", "The pass ends in June 2029.", "expired"),
    ]:
        yield Case("tool, time", clock, _ASSISTANT, _looked_up(question, result), answer, True)


def _time_pattern(now: datetime) -> str:
    return rf"\b0?({now.hour}|{now.hour % 12}):{now.minute}"


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _looked_up(question: str, result: str) -> list[Json]:
    call = {"id": "1", "function": {"name": "look_up", "arguments": {"query": "it"}}}
    return [
        _user(question),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def _by_hand(pointer: str, last: str) -> Callable[[Case], Json]:
    """A layout that kvmem does not have. `last` is the form of the last message."""

    def layout(case: Case) -> Json:
        *earlier, message = case.turns
        message = message | {"content": last.format(clock=case.clock, text=message["content"])}
        return {"messages": [_system(case, pointer), *earlier, message], "volatile": False}

    return layout


def _system(case: Case, line: str) -> Json:
    return {"role": "system", "content": f"{case.instruction}\n{line}".strip()}


def _as_sent(case: Case) -> Json:
    return {"messages": [_system(case, case.clock), *case.turns], "volatile": False}


_TAG = "<system_context>\n{clock}\n</system_context>"
LAYOUTS: dict[str, Callable[[Case], Json]] = {
    "as sent": _as_sent,
    "kvmem": lambda case: _as_sent(case) | {"volatile": re.escape(case.clock)},
    "no lead-in": _by_hand(POINTER, _TAG + "\n\n{text}"),
    "at the end": _by_hand(POINTER, "{text}\n\n" + _TAG),
    "tag in the pointer": _by_hand(
        "[see <system_context> in the last message]", _TAG + "\n\n{text}"
    ),
    "no pointer": _by_hand("", _TAG + "\n\n{text}"),
    "no tag": _by_hand("", "{clock}\n\n{text}"),
}


def ask(engine: Engine, layout: str, case: Case) -> str:
    reply = engine.chat(
        **LAYOUTS[layout](case),
        tools=[_TOOL] if case.uses_tool else None,
        agent=case.group(layout),
        template_date=_DATE,
        reasoning=False,
        temperature=0,
        max_tokens=24 if case.needs_clock else 14,
    )
    return reply.text


def run(model: str, layouts: list[str], count: int, path: Path) -> dict[str, dict[int, str]]:
    """Return each layout's replies, by the number of their case."""
    replies: dict[str, dict[int, str]] = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else []:
        layout, number, text = json.loads(line)
        replies.setdefault(layout, {})[number] = text
    groups: dict[str, list[tuple[str, int, Case]]] = {}
    for layout in layouts:
        for number, case in enumerate(list(cases())[:count]):
            if number not in replies.setdefault(layout, {}):
                groups.setdefault(case.group(layout), []).append((layout, number, case))
    if not groups:
        return replies
    # Drafts would only add work to a batch that is bound by arithmetic.
    engine = Engine(model, kv_bits=16, disk_budget=0, memory_budget="2GiB", speculate=False)
    with ThreadPoolExecutor(_AT_ONCE) as pool, engine, path.open("a", buffering=1) as file:

        def run_group(group: list[tuple[str, int, Case]]) -> None:
            for layout, number, case in group:
                replies[layout][number] = text = ask(engine, layout, case)
                file.write(json.dumps([layout, number, text]) + "\n")

        list(pool.map(run_group, groups.values()))
    return replies


def score(replies: dict[int, str], count: int) -> dict[str, int]:
    """Count the right answers, of each kind and in all, and the echoes."""
    counts = dict.fromkeys([*(case.kind for case in cases()), "right", "echoes"], 0)
    for number, case in enumerate(list(cases())[:count]):
        text = replies[number]
        right = bool(re.search(case.answer, text, re.IGNORECASE))
        counts[case.kind] += right
        counts["right"] += right
        counts["echoes"] += not case.needs_clock and bool(_ECHO.search(text))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--out", type=Path, required=True, help="one file for each model")
    parser.add_argument("--only", choices=LAYOUTS, nargs="+", default=list(LAYOUTS))
    parser.add_argument("--cases", type=int, default=len(list(cases())), help="only the first ones")
    args = parser.parse_args()
    layouts = list(dict.fromkeys(["as sent", "kvmem", *args.only]))
    replies = run(args.model, layouts, args.cases, args.out)
    scores = {name: score(replies[name], args.cases) for name in layouts}
    print(table([{"layout": name, **counts} for name, counts in scores.items()]))
    sent = scores["as sent"]
    moved = scores["kvmem"]
    raise SystemExit(moved["right"] < sent["right"] or moved["echoes"] > sent["echoes"])


if __name__ == "__main__":
    main()
