# vrammon's configuration. Every key is optional; those that are not commented out show their defaults.
# Check it with `vrammon check-config`, and apply it with `systemctl reload vrammon`.

listen: 127.0.0.1:10486 # /metrics and the page; or off

thresholds:
  warning: {above: 80%, for: 1s}
  critical: {above: 90%, for: 1s} # idle models may be evicted at this level and above
  host_floor: 1GiB # on an APU, less free RAM than this is critical at once

eviction:
  # when: contended # `vrammon setup` chooses this when it adds the first server
  dry_run: false # true: decide and report, but unload nothing
  max_wait: 4m # the longest that a request waits at a gate
  priority_idle: 1m # how long a model must be idle before a request of lower priority may evict it

# With no servers, vrammon only watches. `vrammon setup` adds those that it finds.
# When a client uses a server's gate, vrammon makes room before the client's model loads.
servers:
#  - {kind: ollama, url: "http://127.0.0.1:11434", gate: "127.0.0.1:11435"}
#  - {kind: llama.cpp, url: "http://127.0.0.1:8080", gate: "127.0.0.1:8081"}

# The first rule that matches applies. The model with the lowest priority is evicted first,
# and the request with the highest priority is served first.
models:
#  - {match: "nomic-embed*", pinned: true}
#  - {match: "qwen*", priority: 10}
#  - {match: "voice*", priority: 100, warm: true} # loaded again whenever there is room
#  - {match: "rerank*", max_wait: 5s, on_timeout: forward} # forwarded after 5 s, even without room

hooks:
#  - {events: [critical], command: [/usr/local/bin/shed], repeat: 30s}
#  - {events: [evicted, eviction_failed], webhook: "http://127.0.0.1:9000/gpu"}
#  - {events: [evicted, spilled], notify: "ntfy://ntfy.example/gpu"}
