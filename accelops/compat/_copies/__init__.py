"""Serves the Python that repositories copy around their extensions, since it often leaves them out for CPU tensors.

A copy runs as it is written. Then `_catalogue.AMENDED` or `_without_cupy.py` passes its module to an `amend` function
here, which replaces only what it recognises. `_trial.py` and `_wrappers.py` have what those functions share.
"""
