"""A function that many processes call: what its two sides share."""
