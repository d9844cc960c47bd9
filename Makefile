PYTHON ?= python3
PREFIX ?= /usr/local
DESTDIR ?=
# The service cannot see into home directories, so it prefers the system's Python to one from pyenv or conda.
SERVICE_PYTHON ?= $(shell /usr/bin/python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' \
	2>/dev/null && echo /usr/bin/python3 || echo $(PYTHON))

BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
HOME_DIR := $(PREFIX)/lib/vrammon
UNIT := $(DESTDIR)$(PREFIX)/lib/systemd/system/vrammon.service
USERS := $(DESTDIR)$(PREFIX)/lib/sysusers.d/vrammon.conf
SHARE := $(DESTDIR)$(PREFIX)/share/vrammon
CONFIG := $(DESTDIR)/etc/vrammon/vrammon.yaml
LIVE_SYSTEMD := [ -z "$(DESTDIR)" ] && [ -d /run/systemd/system ]

.PHONY: run demo test lint bench lock install uninstall

run: .venv/.runtime
	@exec $(BIN)/vrammon run $(ARGS)

demo: .venv/.runtime
	@exec $(BIN)/vrammon demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude '*.md' .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m tests.bench $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

.venv/.runtime: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/python $(PIP) --editable '.[dev]'
	@touch $@

install:
	umask 022 && $(SERVICE_PYTHON) -m venv --clear "$(DESTDIR)$(HOME_DIR)"
	umask 022 && "$(DESTDIR)$(HOME_DIR)/bin/python" $(PIP) .
	install -d "$(DESTDIR)$(PREFIX)/bin" "$(DESTDIR)$(PREFIX)/lib/systemd/system"
	printf '#!%s/bin/python -I\nfrom vrammon.cli import main\n\nmain()\n' "$(HOME_DIR)" > "$(DESTDIR)$(PREFIX)/bin/vrammon"
	chmod 755 "$(DESTDIR)$(PREFIX)/bin/vrammon"
	sed 's|/usr/local|$(PREFIX)|g' systemd/vrammon.service > "$(UNIT)"
	chmod 644 "$(UNIT)"
	install -D -m 644 systemd/vrammon.sysusers "$(USERS)"
	install -D -m 644 systemd/holders.conf "$(SHARE)/holders.conf"
	[ -e "$(CONFIG)" ] || [ -L "$(CONFIG)" ] || install -D -m 644 config/vrammon.yaml "$(CONFIG)"
	@if $(LIVE_SYSTEMD); then systemd-sysusers "$(USERS)" && systemctl daemon-reload && systemctl try-restart vrammon; fi
	@echo "Installed. Start it with: sudo systemctl enable --now vrammon"

uninstall:
	@if $(LIVE_SYSTEMD) && [ -e "$(UNIT)" ]; then systemctl disable --now vrammon; fi
	rm -rf "$(DESTDIR)$(HOME_DIR)" "$(SHARE)"
	rm -f "$(DESTDIR)$(PREFIX)/bin/vrammon" "$(UNIT)" "$(USERS)"
	@if cmp -s config/vrammon.yaml "$(CONFIG)"; then rm "$(CONFIG)"; elif [ -e "$(CONFIG)" ]; then echo "Kept $(CONFIG)"; fi
	@if $(LIVE_SYSTEMD); then systemctl daemon-reload; fi
	@echo "Removed. The history in /var/lib/vrammon stays, and so does its owner, the vrammon user."
