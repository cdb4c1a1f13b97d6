"""The files that a report can be written as: a renderer for each, and the table that lists them."""
