"""The commands: they parse, call and print, and are the only code that exits."""
