"""YAML into typed settings."""

from vrammon.settings.schema import ConfigError, Settings

__all__ = ["ConfigError", "Settings"]
