# The configuration of every node. With no servers, vrammon only watches. docs/reference/configuration.md has the keys.
thresholds:
  warning: {above: 80%}
  critical: {above: 90%}
