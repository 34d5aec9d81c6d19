"""`compare`: a user's function under eager, Inductor and us, side by side."""
