"""A local LLM backend for agent frameworks, with a persistent 4-bit KV cache for each agent."""
