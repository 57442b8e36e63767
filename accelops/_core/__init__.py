"""The frame behind `accelops.extend`. `docs/architecture.md` follows a call through its modules."""
