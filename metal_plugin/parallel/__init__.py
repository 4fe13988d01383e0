"""One model in several processes: how they meet, and how they divide it."""
