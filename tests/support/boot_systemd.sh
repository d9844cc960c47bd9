#!/bin/sh
# boot_systemd.sh FOLDER: as PID 1 of new namespaces, builds a root of its own and becomes systemd in it.
# FOLDER holds etc/, local/ (its /usr/local), root/ (a simulated machine) and out/ (writable from inside).
# FOLDER/shared has a line "ro PATH" or "rw PATH" for each further folder that is to be seen inside, at the same path.
set -eu

# /proc is still the caller's, so it shows the parent, which has the mounts that must stay as they are.
while read -r field parent && [ "$field" != PPid: ]; do :; done </proc/self/status
if [ $$ != 1 ] || ! outside=$(readlink "/proc/$parent/ns/mnt") || [ "$outside" = "$(readlink /proc/self/ns/mnt)" ]; then
  echo "Refusing to run: this is not PID 1 of a mount namespace of its own." >&2
  exit 2
fi

folder=$1 new=$1/new
mkdir "$new"
mount --make-rprivate /
mount -t tmpfs -o mode=755 tmpfs "$new"
cd "$new"
mkdir -p etc home opt run tmp var/tmp var/log proc sys dev out old
chmod 1777 tmp var/tmp
ln -s /run var/run
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
# It has the machine's programs and list of packages. What it writes over them stays in the tmpfs.
for path in usr var/lib/dpkg; do
  mkdir -p "$path" ".changes/$path" ".work/$path"
  [ ! -d "/$path" ] || mount -t overlay -o "lowerdir=/$path,upperdir=.changes/$path,workdir=.work/$path" overlay "$path"
done
mount -t tmpfs -o mode=755 tmpfs usr/lib/systemd/system # none of the machine's units
mount --bind "$folder/local" usr/local
mount --bind "$folder/etc" etc
mount --bind "$folder/out" out
while read -r access path; do
  mkdir -p ".$path"
  mount -o "bind,$access" "$path" ".$path"
done <"$folder/shared"

mount -t tmpfs -o mode=755 tmpfs dev # unless it is a mount point, systemd puts the real devices here
mkdir dev/pts dev/shm
cp -r "$folder/root/dev/." dev
chmod a+rw dev/kfd dev/dri/*
for name in null zero random urandom; do touch "dev/$name" && mount --bind "/dev/$name" "dev/$name"; done
mount -t devpts -o newinstance devpts dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t proc proc proc
mount -o bind,ro proc/sys proc/sys
mkdir -p "$folder/root/sys/fs/cgroup"
mount -o bind,ro "$folder/root/sys" sys
mount -t cgroup2 cgroup2 sys/fs/cgroup

pivot_root . old
umount -l /old
mount --make-rshared /
exec setpriv --bounding-set -sys_boot,-sys_time,-sys_module,-sys_rawio \
  env -i container=test SYSTEMD_GENERATOR_PATH=/none \
  SYSTEMD_UNIT_PATH=/etc/systemd/system:/usr/local/lib/systemd/system:/usr/lib/systemd/system \
  /usr/lib/systemd/systemd --system --unit=basic.target --log-target=null
