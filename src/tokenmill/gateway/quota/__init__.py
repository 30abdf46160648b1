"""What callers have used, and how much more they may."""
