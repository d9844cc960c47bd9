"""What programs that embed vrammon call."""
