from hypothesis import HealthCheck, settings

# Seeded and quick. `pytest --hypothesis-profile=thorough` searches longer, from a fresh seed.
settings.register_profile("thorough", max_examples=5000, deadline=None)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
