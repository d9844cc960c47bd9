"""The process: signals, systemd, /metrics, the page, and the server side of the socket."""
