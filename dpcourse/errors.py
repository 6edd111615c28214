"""The errors that every layer of the package may raise."""


class Unsupported(RuntimeError):
    """A use that the design cannot honour. The message names the cause and the way out."""


class OutOfStep(Unsupported):
    """Ranks asked for different transfers at the same moment. No payload was mixed."""


class PeerLost(RuntimeError):
    """A peer did not answer within the timeout, or its connection closed."""
