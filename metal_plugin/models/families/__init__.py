"""What the plugin knows about particular families of models."""
