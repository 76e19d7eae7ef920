"""What is kept between calls: each device's stored files, its tuned tiles, and sparse attention's patterns."""
