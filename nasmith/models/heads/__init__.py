"""Networks that turn a pyramid's head outputs into predictions."""
