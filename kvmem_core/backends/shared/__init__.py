"""Code that several backends use. It knows no particular device."""
