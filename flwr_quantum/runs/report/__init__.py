"""`report.html` and its SVG figures, drawn from stored results alone."""
