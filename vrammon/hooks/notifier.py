"""Run as a program: sends one notification. Apprise is large, so the daemon never loads it itself.

The URL holds a secret, so it arrives on stdin, and nothing that Apprise says is passed on.
"""

import json
import sys

NOT_SENT, BAD_URL = 1, 3

if __name__ == "__main__":
    import apprise

    order, sender = json.load(sys.stdin), apprise.Apprise()
    if not sender.add(order["url"]):
        sys.exit(BAD_URL)
    sent = "body" not in order or sender.notify(order["body"], order["title"], order["type"], apprise.NotifyFormat.TEXT)
    sys.exit(0 if sent else NOT_SENT)
