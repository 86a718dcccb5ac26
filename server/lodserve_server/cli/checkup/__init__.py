"""What `lodserve doctor` and `lodserve bench` find out about a box."""
