"""The devices. This is the only package that knows one by name."""
