"""`domino-triton doctor`: looks at the machines, tries them, and reports."""
