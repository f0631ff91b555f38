"""Prompt in: messages to tokens."""
