"""`verify`: holds each stage against the one before it. `call` runs the checks in `trace`, `lowering` and `plan`."""
