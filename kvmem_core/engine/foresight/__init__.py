"""Foreseeing an agent's next prompt from how its earlier calls changed its history."""
