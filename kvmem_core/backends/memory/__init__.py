"""How much memory the engines may use, and keeping the weights resident."""
