"""Our speed beside mlx-lm's and other servers'. `rounds.run_bench` is the entry."""
