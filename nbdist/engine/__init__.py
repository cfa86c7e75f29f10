"""What runs on a rank around each job."""
