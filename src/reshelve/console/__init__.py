"""Text formatting and progress display for a terminal."""
