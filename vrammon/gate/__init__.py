"""HTTP in front of a server. It forwards; the server's file says which requests load, and the policy says when."""
