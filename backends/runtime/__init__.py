"""Running the native libraries: finding one that fits the node, checking its manifest, and calling it."""
