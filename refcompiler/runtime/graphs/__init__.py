"""Graph trees: device work is recorded once and replayed, so that a call costs one launch in place of hundreds.

`regions` cuts a plan into the parts that can be recorded, and `graphed` runs it by those. `tree` chooses or makes a
recording for each call, `slots` holds the memory of the values that outlive one, and `placement` decides what lies
where. No part of it knows a device, beyond its `GraphDriver`.
"""
