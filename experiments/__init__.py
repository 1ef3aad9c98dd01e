"""Entry points and shipped configs, and the code that wires the library together."""
