"""The HTTP server. All but the dispatcher need the extra `serve`."""
