"""Looks at the user's model as it is now, and gives `Weights` or a reason to decline."""
