"""The engines over HTTP. `app.create_app` builds the ASGI app, and `run` puts it on a socket."""
