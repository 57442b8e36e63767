"""The measurements of `accelops bench`."""
