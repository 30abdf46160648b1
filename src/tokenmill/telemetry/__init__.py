"""What the product says about itself: metrics, the access log and progress bars."""
