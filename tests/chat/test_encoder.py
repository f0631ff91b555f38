import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvmem_core.chat.prompt import encoder as encoder_module
from tests.chat.families import TEMPLATES, family, user, wrap

PIECES = [
    *("<|user|>", "<|end|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>", "<mask>", "<b>"),
    *(
        "<|",
        "|>",
        "<",
        "user",
        "end",
        " ",
        "  ",
        "\n",
        "\n\n",
        "a",
        "ab",
        "é",
        "e\u0301",
        "語",
        "1",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@cache
def sentencepiece(legacy):
    """The two ways in which Llama 2, Mistral and Phi-3 tokenizers put a space before a text."""
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(
        [
            AddedToken("<s>", normalized=legacy),
            AddedToken("<mask>", lstrip=True),
            *(AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")),
        ]
    )
    backend.add_tokens(["<b>"])
    return wrap(backend, (TEMPLATES / "phi3.jinja").read_text(), eos_token="</s>")


MODELS = {
    "byte-level": lambda: family("smollm2"),
    "stripping": lambda: family("phi3"),
    "metaspace": lambda: sentencepiece(False),
    "legacy": lambda: sentencepiece(True),
}


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(start=TEXTS, more=TEXTS)
def test_cached_encoding_equals_a_fresh_one(kind, start, more):
    model = MODELS[kind]()
    for text in (start, start + more, more + start):
        assert list(model.format._encoder.encode(text)) == model.encode(text)


@pytest.mark.parametrize("kind", MODELS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(text=TEXTS)
def test_escaped_text_is_encoded_as_if_there_were_no_control_tokens(kind, text):
    model = MODELS[kind]()
    encoder = model.format._encoder
    expected = model.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    model.encode("")  # switches the splitting off again
    assert list(encoder.encode(encoder.escape(text))) == expected


def cached(encoder):
    return encoder._cache._young.keys() | encoder._cache._old.keys()


@pytest.mark.parametrize("kind", MODELS)
def test_a_count_in_pieces_is_exact(kind, monkeypatch):
    monkeypatch.setattr(encoder_module, "_PIECE_CHARS", 301)
    monkeypatch.setattr(encoder_module, "_BATCH_CHARS", 1000)
    encoder = MODELS[kind]().format._encoder
    words = ["the", " the", "ing", " ", "   ", "\n", "1234", "語", "a", "b", "<|im_end|>", "</s>"]
    text = encoder.escape("".join(random.Random(0).choices(words, k=4000)))
    length = len(encoder.encode(text))
    assert encoder.count(text) == length
    encoder.forget()
    assert len(encoder.encode(text, limit=length)) == length
    encoder.forget()
    with pytest.raises(encoder_module.TooManyTokensError):
        encoder.encode(text, limit=length // 2)


def test_a_new_turn_encodes_only_its_own_text():
    model = family("qwen2_5")
    messages = [user(f"Message number {at}.") for at in range(50)]
    model.prompt(messages)
    before = cached(model.format._encoder)
    model.prompt([*messages, user("One more.")])
    assert cached(model.format._encoder) - before == {"<|im_start|>user\nOne more."}


def test_the_cache_stays_bounded_and_right_under_threads(monkeypatch):
    monkeypatch.setattr(encoder_module, "_CACHED_CHARS", 3000)
    model = family("qwen2_5")
    encoder = model.format._encoder
    texts = [f"<|im_start|>{at % 40}<|im_end|>{at} " * 3 for at in range(200)]
    with ThreadPoolExecutor(4) as pool:
        encoded = [list(tokens) for tokens in pool.map(encoder.encode, texts)]
    assert encoded == [model.encode(text) for text in texts]
    assert sum(map(len, cached(encoder))) <= 3000


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_replies_lose_only_their_first_space(legacy):
    model = sentencepiece(legacy)
    assert model.parse(model.prompt([user("a")]), "a a 語").text == "a a 語"
    prompt = model.prompt([user("a"), {"role": "assistant", "content": "b"}])
    assert model.parse(prompt, "a a").text == " a a"


@pytest.mark.parametrize("legacy", [False, True])
def test_grammars_work_on_sentencepiece(legacy):
    model = sentencepiece(legacy)
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": "ab a 語"}}}
    prompt = model.prompt([user("a")], response_format=wanted)
    constraint, parser = model.format.constraint(prompt), model.format.parser(prompt)
    while not parser.done:
        token = int(constraint.mask().nonzero()[0][-1])
        constraint.accept(token)
        parser.feed(token)
    parser.finish()
    assert parser.text == '"ab a 語"'
