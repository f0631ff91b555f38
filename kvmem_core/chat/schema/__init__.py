"""JSON Schema: one normal form for every draft, its alternatives, and bounded validation."""
