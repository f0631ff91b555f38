"""The commands, as the docs show them."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvmem import Engine, InvalidRequestError
from kvmem_core.cli import main
from kvmem_core.cli.text import read_text
from tests.helpers import page_files
from tests.tiny import ask, conversation, text

NOTES = f"Café notes, 研究.\n\n{text(300)}\n"
ODD_ID = "../[red]<b>研究\x1b[2J"


@pytest.fixture
def kvmem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVMEM_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(main, arguments, input, catch_exceptions=False, color=True)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run


def test_an_agents_life(kvmem, tiny, tmp_path):
    assert "No agents" in kvmem("agents", "ls")
    assert not (tmp_path / "cache").exists()
    (tmp_path / "notes.txt").write_text(NOTES, "utf-16", newline="\r\n")
    primed = kvmem(
        "agents", "prime", "notes.txt", "--encoding", "utf-16", "--model", tiny(), "--json"
    )
    kvmem("agents", "fork", "notes", ODD_ID)
    assert kvmem("agents", "pin", ODD_ID, "--json")["pinned"]
    for shown in (kvmem("agents", "ls"), kvmem("agents", "show", ODD_ID)):
        assert "../[red]<b>研究\\x1b[2J (pinned)" in shown and "\x1b" not in shown
    conversations = kvmem("agents", "show", "notes", "--json")["conversations"]
    assert conversations[0]["messages"] == [{"role": "system", "content": NOTES}]

    kvmem("agents", "export", "notes", "notes.safetensors")
    assert "no agent 'note'" in kvmem("agents", "rm", "notes", "note", status=1)
    kvmem("agents", "rm", "notes", ODD_ID)
    assert kvmem("agents", "ls", "--all", "--json") == page_files(tmp_path / "cache") == []
    refusal = kvmem("agents", "import", "notes.safetensors", "--model", tiny("qwen3"), status=1)
    assert "another model" in refusal
    kvmem("agents", "import", "notes.safetensors", "--as", "back")
    with Engine(tiny()) as engine:
        reply = ask(engine, conversation(NOTES, "hello"), agent="back")
    assert reply.usage.cached_tokens == primed["tokens"]

    assert kvmem("agents", "verify", "--json")["damaged"] == []
    page_files(tmp_path / "cache")[0].write_bytes(b"junk")
    assert "1 damaged" in kvmem("agents", "verify", status=1)
    rebuilt = kvmem("agents", "rebuild", "back", "--model", tiny("qwen3"), "--json")
    assert (rebuilt["model"], rebuilt["branches"]) == (tiny("qwen3"), 1)
    assert kvmem("agents", "gc", "--disk-budget", "100KiB", "--json")["freed_bytes"] > 0
    assert kvmem("agents", "ls", "--json") == []


def test_listing_loads_no_model():
    code = "from kvmem_core.cli import main; import sys; main(['agents', 'ls'], standalone_mode=0)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'mlx' not in sys.modules"], check=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "notes").write_text(NOTES, encoding, newline=newline)
    if encoding.startswith("utf-8"):
        assert read_text(tmp_path / "notes") == NOTES
    else:
        with pytest.raises(InvalidRequestError, match="--encoding"):
            read_text(tmp_path / "notes")
    assert read_text(tmp_path / "notes", encoding) == NOTES


def test_text_that_cannot_be_read_says_why(tmp_path):
    path = tmp_path / "notes"
    for data, cause in [(b" \n", "empty"), (bytes(99), "not a text"), (b"caf\xe9", "--encoding")]:
        path.write_bytes(data)
        with pytest.raises(InvalidRequestError, match=cause):
            read_text(path)
    assert read_text(path, "cp1252") == "café"


def test_chat_resumes_its_conversation(kvmem, tiny):
    command = ("chat", "--model", tiny(), "--max-tokens", "4", "--system", text(100))
    assert "Nothing was reused" in kvmem(*command, input="hello\n\n")
    resumed = kvmem(*command, input=f"{text(9000)}\nagain\n")
    assert "Resuming chat after 3 messages" in resumed
    assert "context length exceeded" in resumed
    assert "extends the stored conversation" in resumed


def test_doctor(kvmem, tiny, tmp_path, monkeypatch):
    found = kvmem("doctor", tiny("gemma3_text"), "--tokens", "256", "--json")
    assert "sliding window of 32" in found["layers"][0]
    four, eight, exact = found["kv_bits"].values()
    assert four["kl"] > eight["kl"] > exact["kl"] == 0
    assert four["bytes_per_token"] == 2 * 2 * 2 * 64 * 4.5 / 8
    assert four["agents"]["4096"] > eight["agents"]["4096"] > exact["agents"]["4096"]
    if found["device"] == "cpu":
        tool = tmp_path / "nvidia-smi"
        tool.write_text("#!/bin/sh\necho 'GPU 0: Some Card (UUID: GPU-1)'\n")
        tool.chmod(0o700)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        shown = kvmem("doctor", tiny("lfm2"), "--tokens", "256")
        assert "Some Card is unused" in shown and "mlx[cuda13]" in shown
        assert "recurrent layers" in shown


def test_errors_are_one_line(kvmem):
    assert kvmem("agents", "ls", "--disk-budget", "lots", status=1).startswith("Error: disk_budget")
    assert "there is no folder" in kvmem("demo", "--model", "/no/such/model", status=1)


def test_the_demo_resumes_every_agent(kvmem, tiny):
    rows = [row.split() for row in kvmem("demo", "--model", tiny()).splitlines() if " disk " in row]
    assert [row[0] for row in rows] == [f"langchain/{n}" for n in ("stock", "routes", "repairs")]
    assert all(int(row[1]) > 0.95 * int(row[3]) for row in rows)


def test_chat_takes_a_picture_and_has_it_still_tomorrow(kvmem, seeing, tmp_path):
    from tests.vision.pictures import noise

    noise(1).save(tmp_path / "my shot.png")
    (tmp_path / "notes.pdf").write_bytes(b"%PDF-1.7")
    command = ("chat", "--model", seeing, "--max-tokens", "4")
    lines = [f"/image {tmp_path}/notes.pdf", f"/image '{tmp_path}/my shot.png'", "What is this?"]
    assert "notes.pdf is a PDF" in kvmem(*command, input="\n".join(lines))
    assert "extends the stored conversation" in kvmem(*command, input="And now?\n")
    assert re.search(r"\[image \w{8}\]What is this", kvmem("agents", "show", "chat"))
