"""Capture: Dynamo turns Python into FX graphs, and this folder ties them to the user's program."""
