"""What sets the sign of a head: the first steps of J.1's transformers, from other starts."""
