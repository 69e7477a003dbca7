"""Watches lanes and servers from outside: their figures, their rates, and who stalls a writer."""
