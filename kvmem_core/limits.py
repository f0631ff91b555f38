"""Bounds on one request, far above real use, so that a runaway caller is refused quickly."""

MAX_PROMPT_CHARS = 16_000_000
MAX_MESSAGES = 20_000
MAX_TOOLS = 512
MAX_JSON_DEPTH = 64
MAX_STOP_STRINGS = 64
MAX_TOP_LOGPROBS = 1 << 20
MAX_NAME_CHARS = 512
MAX_QUEUED_REQUESTS = 1024
MAX_SUBSCHEMAS = 20_000
