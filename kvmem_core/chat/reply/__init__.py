"""Reply out: tokens to text, reasoning and tool calls."""
