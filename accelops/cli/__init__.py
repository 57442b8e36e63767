"""The `accelops` command."""
