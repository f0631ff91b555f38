import datetime

import pytest
from tokenizers import Tokenizer

from tests.chat.families import _vocabulary, family, system, user, wrap
from tests.tiny import CHATML

ROUTES = [
    ("{{ strftime_now('%d %B %Y') }}", "%d %B %Y"),
    ("{% set form = '%Y-' ~ '%m-%d' %}{{ strftime_now(form) }}", "%Y-%m-%d"),
    ("{% set now = strftime_now %}{{ now(format='%A %-d, 100%%d') }}", "%A %-d, 100%%d"),
    ("{% macro day() %}{{ strftime_now('%F')[5:] }}{% endmacro %}{{ day() }}", "%m-%d"),
    ("{{ date_string if date_string is defined else '26 Jul 2024' }}", "%d %b %Y"),
]


@pytest.mark.parametrize(("source", "form"), ROUTES)
def test_every_route_gives_the_real_date_unless_it_is_fixed(source, form):
    model = wrap(Tokenizer.from_str(_vocabulary()), f"\n{source}|{CHATML}", eos_token="<|im_end|>")
    prompt = model.prompt([user("?")])
    today = datetime.date.fromisoformat(prompt.today)
    assert datetime.date.today() - today <= datetime.timedelta(days=1)
    assert model.decode(prompt.tokens).startswith(f"\n{today:{form}}|")

    fixed = model.prompt([user("?")], template_date="1999-01-02")
    assert model.decode(fixed.tokens).startswith(f"\n{datetime.date(1999, 1, 2):{form}}|")
    assert fixed.today is None


@pytest.mark.parametrize(
    ("name", "messages", "options", "prints"),
    [
        ("llama3_1", [user("?")], {}, True),
        ("llama3_1", [user("?")], {"template_args": {"date_string": "Doomsday"}}, False),
        ("gptoss", [system("Rules."), user("?")], {}, True),
        ("mistral_medium_3_5_v2", [user("?")], {}, True),
        ("mistral_medium_3_5_v2", [system("Rules."), user("?")], {}, False),
        ("qwen3", [user("?")], {}, False),
    ],
)
def test_a_prompt_has_a_date_only_if_it_printed_todays(name, messages, options, prints):
    assert bool(family(name).prompt(messages, **options).today) == prints
