"""accelops' own operators, a package each. They are written on `accelops.extend` alone, as anyone's can be.

A package's `__init__` has the public function and the definition. Its `kernels`, `cases` and `bench` are imported when
they are first needed. The plain modules here are shared by several operators.
"""
