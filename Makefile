PYTHON ?= python3
DESTDIR ?=
IS_ROOT := $(filter 0,$(shell id -u))
# Root and packagers install for the system, and anyone else for themselves.
FOR_SYSTEM := $(IS_ROOT)$(DESTDIR)
PREFIX ?= $(if $(FOR_SYSTEM),/usr/local,$(HOME)/.local)
# The daemon cannot see into home directories, so it prefers the system's Python to one from pyenv or conda.
SERVICE_PYTHON ?= $(shell /usr/bin/python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' \
	2>/dev/null && echo /usr/bin/python3 || echo $(PYTHON))
# The tests mostly wait, so each core gets four workers.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores > 3 ? 12 : 4 * cores)))
# The tests start the command hundreds of times, and each start would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
PYTEST := -m pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
SHIPPING_TESTS := test-install test-systemd test-deb test-kubernetes test-services test-guides

HOME_DIR := $(PREFIX)/lib/vrammon
DRAFT := $(DESTDIR)$(HOME_DIR).new
REPLACED := $(DESTDIR)$(HOME_DIR).old
COMMAND := $(PREFIX)/bin/vrammon
SHARE := $(DESTDIR)$(PREFIX)/share
UNIT := $(DESTDIR)$(PREFIX)/lib/systemd/system/vrammon.service
USERS := $(DESTDIR)$(PREFIX)/lib/sysusers.d/vrammon.conf
CONFIG := $(DESTDIR)/etc/vrammon/vrammon.yaml
SETUPS_UNIT := $(if $(FOR_SYSTEM),$(DESTDIR)/etc/systemd/system,$(or $(XDG_CONFIG_HOME),$(HOME)/.config)/systemd/user)/vrammon.service
# `vrammon setup` writes these, so that the daemon may start and stop the services in its configuration.
PERMISSION := "$(DESTDIR)/etc/polkit-1/rules.d/50-vrammon-services.rules" \
	"$(DESTDIR)"/etc/systemd/system/vrammon-container-*.service
# `vrammon setup` of earlier releases left this file, which would put a removed user back in the group.
OLD_USERS := $(DESTDIR)/etc/sysusers.d/vrammon.conf
DROP_OLD_USERS := [ "$$(grep -sv '^m [^ ]* vrammon$$' "$(OLD_USERS)")" != "$$(cat systemd/vrammon.sysusers)" ] || rm "$(OLD_USERS)"
OWN_CONFIG := $(if $(FOR_SYSTEM),$(CONFIG),$(or $(XDG_CONFIG_HOME),$(HOME)/.config)/vrammon/vrammon.yaml)
SYSTEMCTL := systemctl$(if $(FOR_SYSTEM),, --user)
LIVE_SYSTEMD := [ -z "$(DESTDIR)" ] && $(SYSTEMCTL) show-environment >/dev/null 2>&1
RUNS_THIS_COPY := $(SYSTEMCTL) show --property ExecStart vrammon | grep -qF "path=$(COMMAND) "

.PHONY: run demo setup install install-program install-service uninstall deb \
	test $(SHIPPING_TESTS) test-estimates test-servers test-page test-oldest test-gpu lint bench trial lock

run: .venv/.runtime
	@exec $(BIN)/vrammon run $(ARGS)

demo: .venv/.runtime
	@exec $(BIN)/vrammon demo $(ARGS)

# The daemon runs an installed copy, so that it outlives the clone and a pull changes nothing under it.
setup: install
	@exec "$(COMMAND)" setup $(ARGS)

install: install-program $(if $(FOR_SYSTEM),install-service)
	@if $(LIVE_SYSTEMD); then $(if $(FOR_SYSTEM),systemd-sysusers "$(USERS)" &&) $(SYSTEMCTL) daemon-reload && \
		if $(RUNS_THIS_COPY); then $(SYSTEMCTL) try-restart vrammon; fi; fi
	@echo "Installed $(COMMAND).$(if $(filter setup,$(MAKECMDGOALS)),, Start it with: $(if $(FOR_SYSTEM),sudo )vrammon setup)"
	@$(if $(FOR_SYSTEM)$(findstring :$(PREFIX)/bin:,:$(PATH):),,echo "Add $(PREFIX)/bin to your PATH.")

# It is built beside the last copy, which a failed download therefore leaves working.
# The last copy is moved before it is deleted, which takes seconds, so that the daemon can restart meanwhile.
install-program:
	umask 022 && $(SERVICE_PYTHON) -m venv --clear "$(DRAFT)"
	umask 022 && "$(DRAFT)/bin/python" $(PIP) . || { rm -rf "$(DRAFT)"; exit 1; }
	umask 022 && "$(DRAFT)/bin/python" -I config/shell_help.py "$(SHARE)"
	find "$(DRAFT)/bin" -type f -delete
	rm -rf "$(REPLACED)"
	[ ! -e "$(DESTDIR)$(HOME_DIR)" ] || mv "$(DESTDIR)$(HOME_DIR)" "$(REPLACED)"
	mv "$(DRAFT)" "$(DESTDIR)$(HOME_DIR)"
	rm -rf "$(REPLACED)"
	install -D -m 755 /dev/null "$(DESTDIR)$(COMMAND)"
	printf '#!%s/bin/python -I\nfrom vrammon.cli import main\n\nmain()\n' "$(HOME_DIR)" > "$(DESTDIR)$(COMMAND)"

install-service:
	install -D -m 644 systemd/vrammon.service "$(UNIT)"
	sed -i 's|/usr/local|$(PREFIX)|g' "$(UNIT)"
	install -D -m 644 systemd/vrammon.sysusers "$(USERS)"
	@$(DROP_OLD_USERS)
	install -D -m 644 systemd/holders.conf "$(SHARE)/vrammon/holders.conf"
	[ -e "$(CONFIG)" ] || [ -L "$(CONFIG)" ] || install -D -m 644 config/vrammon.yaml "$(CONFIG)"

uninstall:
	@if $(LIVE_SYSTEMD) && $(RUNS_THIS_COPY); then $(SYSTEMCTL) disable --now vrammon; fi
	@if grep -qs '^# Written by `vrammon setup`' "$(SETUPS_UNIT)" && grep -qF "ExecStart=$(COMMAND) " "$(SETUPS_UNIT)"; \
		then rm "$(SETUPS_UNIT)"; fi
	$(if $(FOR_SYSTEM),rm -f $(PERMISSION))
	@$(if $(FOR_SYSTEM),$(DROP_OLD_USERS))
	rm -rf "$(DESTDIR)$(HOME_DIR)" "$(SHARE)/vrammon"
	rm -f "$(DESTDIR)$(COMMAND)" "$(UNIT)" "$(USERS)" "$(SHARE)/man/man1/vrammon.1" "$(SHARE)/zsh/site-functions/_vrammon" \
		"$(SHARE)/bash-completion/completions/vrammon" "$(SHARE)/fish/vendor_completions.d/vrammon.fish"
	@$(if $(FOR_SYSTEM),if cmp -s config/vrammon.yaml "$(CONFIG)"; then rm "$(CONFIG)"; elif [ -e "$(CONFIG)" ]; then echo "Kept $(CONFIG)"; fi)
	@if $(LIVE_SYSTEMD); then $(SYSTEMCTL) daemon-reload; fi
	@echo "Removed. $(if $(FOR_SYSTEM),The history in /var/lib/vrammon and the vrammon user stay,Your configuration and history stay)."
	@if grep -Eqs '^[^#]*\bgate:' "$(OWN_CONFIG)"; then \
		echo "The gates are gone. Point their clients at the servers, or swap back the ports that you gave to gates."; fi

DIST ?= dist
deb:
	sh config/debian/build.sh "$(DIST)"

test: .venv/.dev
	$(BIN)/python $(PYTEST) $(ARGS)

# These build and install the program, and most need root to make namespaces of their own.
$(SHIPPING_TESTS): test-%: .venv/.dev
	$(BIN)/python -m pytest -m shipping tests/ship/test_$*.py $(ARGS)

# Every model shape at three context sizes, in the real servers. A load keeps a core busy, so each core gets one worker.
test-estimates: .venv/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 -m estimates tests/softgpu/test_estimates.py $(ARGS)

# The real servers, but for one test of taking turns. These tests wait for about half of their time.
test-servers: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 4 --maxschedchunk 1 -m servers $(ARGS)

test-page: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 3 --maxschedchunk 1 -m browser $(ARGS)

# The commands, the daemon, its gates and its hooks, with every dependency at the lowest version that is allowed.
test-oldest: .venv/oldest/.dev
	.venv/oldest/bin/python $(PYTEST) tests/cli/test_looking.py tests/cli/test_top.py tests/gate tests/hooks tests/settings \
		tests/service/test_daemon.py --ignore tests/gate/test_real_servers.py $(ARGS)

test-gpu: .venv/.runtime
	@exec $(BIN)/python -m tests.gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude '*.md' .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m tests.bench $(ARGS)

trial: .venv/.dev
	@exec $(BIN)/python -m tests.softgpu.trial $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

config/kubernetes/monitoring/rules.yaml: config/prometheus/alerts.yml
	{ sed '/^spec:/q' $@; sed 's/^./  &/' $<; } > $@.new && mv $@.new $@

.venv/.runtime: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/python $(PIP) --editable '.[dev]'
	@touch $@

# Everything else stays as it is in the lock file, where the lower bounds allow that.
.venv/oldest/.dev: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile --quiet --no-deps --resolution lowest-direct pyproject.toml --output-file $(@D)/bounds.txt
	cp requirements.lock $(@D)/all.txt
	$(BIN)/uv pip compile --quiet --extra test --constraint $(@D)/bounds.txt pyproject.toml --output-file $(@D)/all.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirement $(@D)/all.txt --editable .
	@touch $@
