"""What a trace's messages say of its quality, worked out alike for every format."""
