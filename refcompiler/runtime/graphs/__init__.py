"""Graph trees: device work is recorded once and replayed, so that a call costs one launch in place of hundreds.

`regions` cuts a plan into the parts that can be recorded, `tree` chooses or makes a recording for each call, and
`slots` holds the memory of the values that outlive one. No part of it knows a device, beyond its `GraphDriver`.
"""
