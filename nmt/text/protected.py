"""Protected spans: text that must come out as it went in. The model sees a stand-in, which it copies."""


def stand_in(number: int) -> str:
    """A sentence's stand-ins count from 1, from left to right."""
    return f"X{number}"
