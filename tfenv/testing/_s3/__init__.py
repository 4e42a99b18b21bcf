"""A loopback endpoint that speaks S3, as one more client of a fake's store."""
