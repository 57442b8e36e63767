"""The parity suite and its tolerances, run by `accelops verify` and by the tests."""
