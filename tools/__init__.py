"""What a user runs to measure or mend."""
