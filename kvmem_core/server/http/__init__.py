"""HTTP itself: request bodies, answers, streams and errors. It knows no engine."""
