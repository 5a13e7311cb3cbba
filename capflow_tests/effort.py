"""How many generated examples a test tries: the number that it names with `--slow`, and a fifth of that without."""

from hypothesis import HealthCheck, settings

_USUAL = 100


def set_effort(*, is_full):
    """Before the test modules are imported. A property test that names no number gets the usual one."""
    seeded = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("seeded", max_examples=_USUAL if is_full else _USUAL // 5, **seeded)
    settings.load_profile("seeded")


def examples(count):
    return -(-count * settings.get_profile("seeded").max_examples // _USUAL)
