"""Device code only: no policy and no allocation."""
