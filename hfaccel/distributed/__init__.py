"""Models that are split over devices or ranks."""
