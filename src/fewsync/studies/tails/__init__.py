"""How often SGD fails under heavy-tailed noise, with and without clipping."""
