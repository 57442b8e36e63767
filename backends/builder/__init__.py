"""Compiling the native libraries: the toolkits, ninja, the cache and the generated headers. `setup.py` uses it too."""
