from msgspec import Struct


class Finding(Struct, frozen=True):
    subject: str
    problem: str
    remedy: str
