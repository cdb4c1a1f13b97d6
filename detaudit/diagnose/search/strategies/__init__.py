"""The strategies of the search. Each looks at the last round, and proposes holds or declines. `order.py` lists them."""
