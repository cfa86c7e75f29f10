"""Every patch of another library, and every private name used from one, in files named after it."""
