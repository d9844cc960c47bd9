"""Threads, child processes, HTTP requests and the logger, made safe for a loop that must never stall."""
