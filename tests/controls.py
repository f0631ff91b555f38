"""What the adapters' tests of the controls share."""

CONTROLS = {
    "template_args": {"tone": "dry"},
    "reasoning_effort": "high",
    "reasoning_budget": 50,
    "template_date": "2031-03-04",
    "repetition_penalty": 1.1,
    "logit_bias": {7: -1.5},
    "timeout": 500.0,
}
THINKS_AND_CALLS = ("<think>", "Easy.", "</think>", "One moment.", "<tool_call>", " 21}")


def record_calls(monkeypatch, engine):
    """Returns a list that gets the messages and the given options of each `chat` and `achat`."""
    calls = []
    for name in ("chat", "achat"):

        def recorded(messages, call=getattr(engine, name), **options):  # noqa: B008
            calls.append((messages, {k: v for k, v in options.items() if v is not None}))
            return call(messages, **options)

        monkeypatch.setattr(engine, name, recorded)
    return calls
