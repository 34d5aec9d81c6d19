"""Tools for looking at a compile: explain it, verify it, shrink a fault, and compare it with its peers."""
