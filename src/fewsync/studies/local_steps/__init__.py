"""When local steps pay."""
