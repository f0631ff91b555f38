"""Validating a request's options and an engine's settings."""

import datetime
import pathlib

import numpy as np
import pytest

from kvmem import Engine, InvalidRequestError
from kvmem_core.config import ENGINE_OPTIONS, Config, EngineArguments
from kvmem_core.options import REQUEST_OPTIONS, ChatArguments, Options

DAY = datetime.date(2031, 3, 4)


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("temperature", 1, 1.0),
        ("temperature", np.float64(0.5), 0.5),
        ("temperature", None, 0.7),
        ("seed", -(10**30), -(10**30)),
        ("max_tokens", 10**30, 10**30),
        ("stop", "\ud83d", ("\ud83d",)),
        ("stop", ["a", "b"], ("a", "b")),
        ("stop", [], ()),
        ("agent", " ../\0é", " ../\0é"),
        ("logit_bias", {"7": -100, 8: 0.5}, {7: -100, 8: 0.5}),
        ("template_date", "2031-03-04", DAY),
        ("template_date", DAY, DAY),
        ("template_date", datetime.datetime(2031, 3, 4, 5), DAY),
        ("template_args", {"a": [{"b": None}]}, {"a": [{"b": None}]}),
    ],
)
def test_an_option_is_accepted(name, given, value):
    assert getattr(Options.parse({name: given}), name) == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": "1"}, "temperature must be a number between 0 and 100, not '1'"),
        ({"top_p": float("nan")}, "top_p must be a number between 0 and 1, not nan"),
        ({"max_tokens": True}, "max_tokens must be a whole number, not True"),
        ({"max_tokens": 0}, "max_tokens must be at least 1, not 0"),
        ({"top_logprobs": 2**21}, "top_logprobs must be at most 1048576, not 2097152"),
        ({"top_k": -(10**5000)}, "top_k must be at least 0, not a value too large to show"),
        ({"reasoning": "no"}, "reasoning must be true or false, not 'no'"),
        ({"agent": ""}, "agent must be a non-empty string"),
        ({"agent": "\ud800"}, "agent is not valid Unicode"),
        ({"agent": "a" * 513}, "agent is longer than 512 characters"),
        ({"stop": ["a", 1]}, "stop[1] must be a string, not 1"),
        ({"stop": 1}, "stop must be a list, not 1"),
        ({"stop": ["a"] * 65}, "stop has more than 64 items"),
        ({"timeout": 0}, "timeout must be above 0, not 0"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a must be keyed by a token id, not 'a'"),
        ({"logit_bias": {1: 101}}, "logit_bias[1] must be a number between -100 and 100, not 101"),
        ({"template_args": [1]}, "template_args must be an object, not [1]"),
        ({"template_args": {"a": {1}}}, "template_args.a must be JSON data, not {1}"),
        ({"template_date": "soon"}, "template_date must be a date, an ISO date such as"),
        ({"template_date": 0}, "template_date must be a date, an ISO date such as"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InvalidRequestError) as caught:
        Options.parse(options)
    assert str(caught.value).startswith(message)


def test_today_is_resolved_once_so_that_a_branch_can_be_rebuilt():
    before = datetime.date.today()
    assert before <= Options.parse({"template_date": "today"}).template_date <= before.today()


def test_an_effort_switches_reasoning_unless_the_caller_does():
    assert Options.parse({"reasoning_effort": "none"}).reasoning is False
    assert Options.parse({"reasoning_effort": "low"}).reasoning is True
    assert Options.parse({"reasoning_effort": "low", "reasoning": False}).reasoning is False


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("kv_bits", " 8 ", 8),
        ("kv_bits", np.int64(16), 16),
        ("prefetch", " Off ", False),
        ("prefetch", 0, False),
        ("progress", "1", True),
        ("max_batch", "4", 4),
        ("disk_budget", "2G", 2 * 10**9),
        ("disk_budget", ".5 KiB", 512),
        ("disk_budget", 1e3, 1000),
        ("adapter_path", "a", pathlib.Path("a").absolute()),
        ("remote_cache", "s3://b/p/", "s3://b/p"),
        ("revision", "1234", "1234"),
    ],
)
def test_a_setting_is_accepted(name, given, value):
    assert getattr(Config.parse({name: given}), name) == value


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[("disk_budget", size) for size in (-0.5, True, float("inf"), "2GiB or so", "1,5GB")],
        *[("max_batch", count) for count in (0, True, 1.5, "many")],
        *[("prefetch", 2), ("kv_bits", 5), ("kernels", "gpu"), ("cache_dir", "")],
    ],
)
def test_a_wrong_setting_is_named(name, given):
    with pytest.raises(InvalidRequestError, match=f"^{name} must be"):
        Config.parse({name: given})


def test_the_typed_keywords_are_the_options():
    assert tuple(EngineArguments.__annotations__) == ENGINE_OPTIONS
    assert tuple(ChatArguments.__annotations__) == REQUEST_OPTIONS


def test_settings_that_mean_the_same_have_one_key(tmp_path, monkeypatch):
    key = Engine.settings_key
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    monkeypatch.chdir(tmp_path)
    assert key("a/b") == key("a/b", kv_bits=4, disk_budget="20GiB", revision="main", kernels=None)
    assert key("model", cache_dir="link/c") == key(tmp_path / "link", cache_dir="./model/c/")
    default, eight = key("a/b"), key("a/b", kv_bits=8)
    assert len({default, eight, key("a/c"), key("a/b", revision="v2")}) == 4
    monkeypatch.setenv("KVMEM_KV_BITS", "8")
    monkeypatch.setenv("KVMEM_API_KEY", "not a setting")
    assert (key("a/b"), key("a/b", kv_bits=4)) == (eight, default)
