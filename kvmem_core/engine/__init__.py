"""Requests in flight: scheduling, running, and the threads around them."""
