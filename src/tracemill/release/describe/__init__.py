"""What a release says about itself: card, Croissant file and provenance."""
