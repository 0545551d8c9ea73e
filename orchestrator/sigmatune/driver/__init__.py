"""The driver: it runs a campaign's rounds within its budget, and commits them."""
