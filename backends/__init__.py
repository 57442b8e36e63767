"""The backends that ship with accelops. They are found through entry points; none of this is public."""
