"""What runs on each broker: restriction, verification and the device mapper."""
