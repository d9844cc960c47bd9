"""How a call to another program fails."""


class CallError(Exception):
    """The message is safe to show: it quotes no URL, key or reply."""


class CallTimeout(CallError):
    """No answer came in time. What was asked for may yet be done."""
