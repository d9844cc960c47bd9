#!/bin/sh
# build.sh DIST: builds the package into that folder. It works on a copy, so the clone gains nothing else.
set -eu
umask 022
mkdir -p "$1"
dist=$(realpath "$1")
cd "$(dirname "$0")/../.."

if ! dpkg-checkbuilddeps config/debian/control 2>/dev/null; then
	echo "Installing the packaging tools that config/debian/control names."
	[ "$(id -u)" = 0 ] && sudo= || sudo=sudo
	$sudo apt-get update -qq
	$sudo apt-get build-dep -y -qq --no-install-recommends ./config >/dev/null
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
cp -r LICENSE Makefile README.md pyproject.toml requirements.lock config docs systemd vrammon "$work/source"
cd "$work/source"
cp -r config/debian debian
{
	cat LICENSE
	printf '\nThe libraries in /usr/lib/vrammon have licences of their own, in their .dist-info folders.\n'
} >debian/copyright
version=$(sed -n 's/^VERSION = "\(.*\)"/\1/p' vrammon/values/version.py)
printf 'vrammon (%s) unstable; urgency=medium\n\n  * Version %s.\n\n -- %s  %s\n' "$version" "$version" \
	"$(sed -n 's/^Maintainer: //p' debian/control)" "$(date -Ru ${SOURCE_DATE_EPOCH:+-d "@$SOURCE_DATE_EPOCH"})" >debian/changelog

# The variables of the make that called this are not for the package's.
DH_QUIET=1 MAKEFLAGS= dpkg-buildpackage --build=binary --no-sign --no-pre-clean
mv -v ../vrammon_*.deb "$dist"
