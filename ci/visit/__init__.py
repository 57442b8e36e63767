"""The legs that run on hardware, within a limit of time."""
