"""Private. The one place that states the release."""

VERSION = "0.2.0"
