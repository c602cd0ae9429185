"""Check that a package still offers all that its last release did."""
