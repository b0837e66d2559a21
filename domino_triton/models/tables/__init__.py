"""The tables of the families, a file for each kind of model. See family.py for what one holds."""
