"""A Mac on paper: counts from the traced Metal path, and estimates of speed that rest on them."""
