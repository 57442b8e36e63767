"""One file per operator, each of which reads as its manual. The public calls are exported by `accelops`."""
