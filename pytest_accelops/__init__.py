"""The pytest plugin: fixtures that run a test on each device and in each dtype of the node.

pytest loads it in every run, so it stands outside the package, and imports torch only once a run has a use for it.
"""

# Each module comes after those that it imports. The fixtures of `_fixtures` must override those of `_sharing`.
pytest_plugins = [
    "pytest_accelops._selection",
    "pytest_accelops._markers",
    "pytest_accelops._sharing",
    "pytest_accelops._fixtures",
    "pytest_accelops._unittest",
]
