"""Snowflake Arctic."""
