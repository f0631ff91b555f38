"""Messages to tokens, and tokens to replies."""
