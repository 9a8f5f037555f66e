"""What each kind of layer does on a packed row, and what a trunk holds for its branches."""
