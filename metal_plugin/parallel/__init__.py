"""One model in several worker processes: their flags, how they meet, and how they divide it."""
