"""What lies behind `system/urls.py` and `system/byte_ranges.py`: clients, listings, retries and the remote cache."""
