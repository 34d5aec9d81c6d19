"""`minify`: cuts a graph down to its fault, and writes that as a script."""
