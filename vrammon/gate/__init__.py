"""An HTTP proxy in front of each server. The server's file says which requests load, and the policy says when."""
