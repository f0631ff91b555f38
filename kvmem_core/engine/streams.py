"""The MLX streams of a worker thread."""

import contextlib
from collections.abc import Iterator

import mlx.core as mx

# MLX starts a native thread for each CPU stream and never ends it, not even in `clear_streams`.
# So a worker borrows its CPU stream, and the next worker uses the same one.
_spare: list[mx.Stream] = []


@contextlib.contextmanager
def worker_streams() -> Iterator[None]:
    """Give this thread a CPU stream. On exit, free its GPU streams and MLX's spare buffers."""
    try:
        stream = _spare.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # a stream that has failed is not passed on
            mx.synchronize(stream)
            _spare.append(stream)
        mx.clear_cache()
        mx.clear_streams()
