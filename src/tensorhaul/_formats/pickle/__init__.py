"""What torch's and Paddle's pickles share."""
