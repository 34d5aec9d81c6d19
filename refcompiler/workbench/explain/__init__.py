"""`explain`: what each stage made of a function, as a report and as a page."""
