"""Text that changes on every call is shown last, and kvmem's own text costs no cache."""

from datetime import UTC, datetime, timedelta

import pytest

from kvmem import Engine, InvalidRequestError
from kvmem_core.cache.messages import arguments_for
from kvmem_core.chat.prompt.clock import find_clocks
from kvmem_core.chat.prompt.volatile import POINTER
from kvmem_core.options import Options
from tests.chat.families import (
    FAMILIES,
    TOOLS,
    assistant,
    family,
    result,
    schema_format,
    system,
    user,
)
from tests.tiny import ask, text

NOW = datetime(2031, 3, 14, 23, 58, 20, tzinfo=UTC)
CLOCKS = [
    "System time: 2031-03-14T23:58:19.104233+00:00",
    "2031-03-14T23:58:19Z",
    "Current time: 2031-03-15 08:58:19+09:00",
    "Current time: 2031-03-15 00:01",
    "current_datetime=2031-03-15 05:28:19.5",
    "Current date and time: Friday, March 14, 2031 at 06:58 PM EST",
    "Today is Fri, 14 Mar 2031 15:56:00 -0800.",
    "Today is March 14th. The time is 7:58 p.m. (America/New_York)",
    "It is now Fri Mar 14 23:58:19 2031",
    "Now: 03/14/31 11:58pm",
    "- Date: 15/03/2031 12:58 (UTC+13)",
    "<time>2031/03/14 23:55</time>",
    "The current time in Kathmandu is 15 March 2031, 05:43.",
    "Aktuelle Zeit: 15.03.2031 00:58",
    "当前时间\uff1a2031年3月15日 07:58:19",
]
NOT_CLOCKS = [
    "Current time: 2031-03-14T21:58:19+00:00",
    "Current time: 2031-03-14 21:58 UTC",
    "Current time: 2031-03-12 23:58",
    "Current time: 2030-03-14 23:58",
    "Current date: 2031-03-14",
    "The shop shuts at 23:58.",
    "The meeting starts on 2031-03-14 at 23:58.",
    "It is due on 2031-03-14 23:58.",
    "Last login time: 2031-03-14 23:58",
    "2031-03-14 23:58:19 ERROR the disk is full",
    "time=2031-03-14T23:58:19Z level=info",
    '{"id": 7, "time": "2031-03-14T23:58:19Z"}',
    "Time: 2031-03-14 22:10\nAnn left.\nTime: 2031-03-14 23:58\nAnn came back.",
    "Current time: 2031-03-14 23:58" + " and so on" * 30,
]


def found(prompt):
    return [prompt[start:end] for start, end in find_clocks(prompt, NOW)]


@pytest.mark.parametrize("line", CLOCKS)
def test_a_running_clock_is_found(line):
    assert found(f"Be brief.\n{line}\nWe open at 9:30 on 3 May 2020.") == [line]


@pytest.mark.parametrize("line", NOT_CLOCKS)
def test_a_log_a_record_or_a_fixed_date_stays(line):
    assert found(f"Be brief.\n{line}\nBe kind.") == []


def test_an_instruction_on_the_line_of_a_clock_stays():
    clock = "The current time is 2031-03-14 23:58."
    assert found(f"You are a helpful assistant. {clock} Be brief.\r\n") == [clock]


def clock(seconds=0):
    return f"System time: {(datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()}"


LOOP = [user("Weather?"), assistant("", ("a", "weather", {"city": "Oslo"})), result("a", "rain")]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("turns", [LOOP, [*LOOP, assistant("Wet."), user("Why?")]])
def test_the_clock_is_read_once_and_last_and_the_history_lacks_it(name, turns):
    model, line = family(name), clock()
    prompt = model.prompt([system(f"Rules.\n{line}"), *turns], tools=TOOLS, reasoning=False)
    shown = model.decode(prompt.tokens)
    assert shown.count(line) == shown.count(POINTER) == 1
    assert shown.index("Oslo") < shown.index(line) < shown.rindex(turns[-1]["content"])

    reply = "<|channel|>final<|message|>So." if name == "gptoss" else "So."
    history = model.format.history(prompt, model.parse(prompt, reply))
    assert history.messages[0] == system(f"Rules.\n{line}")
    later = [system(f"Rules.\n{clock(9)}"), *turns, assistant("So."), user("And?")]
    tokens = model.prompt(later, tools=TOOLS, reasoning=False).tokens
    assert list(tokens[: len(history.tokens)]) == list(history.tokens)
    assert "So." in model.decode(history.tokens)


def test_a_pattern_moves_its_matches_in_the_system_prompt_alone():
    messages = [system("A <m>1\n2</m> B"), system("<m>3</m>"), user("<m>4</m>")]
    assert family("qwen2_5").text(messages, volatile="(?s)<m>.*?</m>|x*") == (
        f"<|im_start|>system\nA {POINTER} B<|im_end|>\n<|im_start|>system\n{POINTER}<|im_end|>\n"
        "<|im_start|>user\n<system_context>\nFor reference: <m>1\n2</m>\n<m>3</m>\n"
        "</system_context>\n\n"
        "<m>4</m><|im_end|>\n<|im_start|>assistant\n"
    )


def test_false_moves_nothing():
    line = clock()
    assert f"system\n{line}<" in family("qwen2_5").text([system(line), user("?")], volatile=False)


@pytest.mark.parametrize("turns", [[], [assistant("Well,")], [user("?"), assistant("Well,")]])
def test_moved_text_is_never_lost_or_put_in_the_models_mouth(turns):
    shown = family("qwen2_5").text([system("Rules. SECRET"), *turns], volatile="SECRET")
    assert shown.count("SECRET") == 1
    assert shown.index("SECRET") < shown.index("<|im_start|>assistant")


def test_a_prime_stores_the_whole_history_without_the_moved_text():
    model, turns = family("qwen2_5"), [user("A long document.")]
    primed = model.format.prefix([system(clock()), *turns], Options())
    later = model.prompt([system(clock(5)), *turns, assistant("Read."), user("So?")])
    assert "A long document." in model.decode(primed.tokens)
    assert list(later.tokens[: len(primed.tokens)]) == list(primed.tokens)


def test_stored_moves_give_a_pattern_that_repeats_them():
    prompt = family("qwen2_5").prompt([system(f"Rules.\n{clock()}"), user("?")])
    pattern = arguments_for(prompt.messages, {"moved": prompt.moves})["volatile"]
    assert family("qwen2_5").prompt(prompt.messages, volatile=pattern).moves == prompt.moves != []


@pytest.mark.parametrize(
    ("pattern", "error"),
    [
        ("(", "not a regular expression"),
        ("(?R)", "not a regular expression"),
        ("", "volatile must be"),
        ("((a{999}[](]){999}){999}", "repeats too much"),
        ("(?x)(a{999}) {999}", "flag"),
        ("(a|aa)+$", "takes too long"),
        (".", "matches more than"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, error):
    with pytest.raises(InvalidRequestError, match=error):
        family("qwen2_5").prompt([system("a" * 5000 + "!"), user("?")], volatile=pattern)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "qwen3_6", "glm4_7", "gemma4", "gptoss"]
)
@pytest.mark.parametrize("place", [2, 3])
def test_a_system_note_keeps_a_tool_loops_reasoning(name, place):
    loop = [LOOP[0], LOOP[1] | {"reasoning_content": "Ponder."}, LOOP[2]]
    plain = family(name).text([system("Rules."), *loop], tools=TOOLS)
    noted = [system(f"Rules.\n{clock()}"), *loop[:place], system("Take note."), *loop[place:]]
    shown = family(name).text(noted, tools=TOOLS)
    assert "Ponder." in plain
    assert shown.index("Ponder.") < shown.rindex("rain") < shown.index("Take note.")


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_history_resumes_under_a_running_clock(tiny, tmp_path, architecture):
    turns, read = [], 0
    with Engine(tiny(architecture), cache_dir=tmp_path) as engine:
        for number in range(3):
            turns.append(user(text(300, number)))
            reply = ask(engine, [system(f"Rules.\n{clock(number)}"), *turns])
            assert reply.usage.cached_tokens >= read
            engine.flush()  # waits for the idle prefill
            turns.append(assistant(reply.text))
            read += 300


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
@pytest.mark.parametrize("examples", [[], [user("one"), assistant('"1"')]])
def test_an_extraction_job_computes_only_each_new_input(tiny, tmp_path, architecture, examples):
    wanted = schema_format({"type": "string", "description": text(500)})
    with Engine(tiny(architecture), cache_dir=tmp_path) as engine:

        def computed(seed):
            messages = [system("Extract."), *examples, user(text(150, seed))]
            usage = ask(engine, messages, response_format=wanted).usage
            engine.flush()
            return usage.prompt_tokens - usage.cached_tokens

        assert computed(1) > 650
        assert computed(1) <= 64
        assert computed(2) < 150 + 64 + 20
