"""Solar Pro."""
