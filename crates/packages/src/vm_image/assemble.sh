#!/usr/bin/env bash
# Assembles disk.raw in the working directory, from Debian's packages. It boots by BIOS, GRUB,
# Ignition and systemd, and has the default and the real-time kernel. Nothing is mounted, so no loop
# device is needed. The only argument, if any, is a Debian mirror.
set -euo pipefail

SUITE=trixie
PACKAGES=(
    linux-image-amd64 linux-image-rt-amd64 grub-pc-bin grub2-common kmod
    dracut dracut-network ignition zstd curl
    systemd-sysv systemd-repart systemd-resolved udev dbus
    e2fsprogs xfsprogs mdadm gdisk
    ca-certificates iproute2 iptables nftables openssh-server procps sudo
)
# In sectors. GRUB's core image lies before the root file system, as on any disk with a GPT.
CORE_START=2048
ROOT_START=4096
DISK_MIB=2048

# file PATH [MODE] writes standard input into the image.
file() { install -D -m "${2:-644}" /dev/stdin "root/$1"; }

# Documentation and the drivers of hardware that QEMU does not emulate only take time.
skipped=()
for path in '/usr/share/'{doc,info,locale,man}'/*' \
    '/usr/lib/modules/*/kernel/'{sound,drivers/{gpu,infiniband,media,iio,staging,net/{wireless,ethernet}}}'/*'; do
    skipped+=("--dpkgopt=path-exclude=$path")
done
# Each kernel's package would make an initramfs before Ignition's module is set up.
# shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1
mmdebstrap --quiet --variant=apt --include="${PACKAGES[*]}" "${skipped[@]}" \
    --setup-hook='install -D /bin/true "$1/etc/kernel/postinst.d/dracut"' \
    --dpkgopt=force-confold --dpkgopt=force-unsafe-io \
    "$SUITE" root "$@"
mv root/etc/kernel/postinst.d/dracut{.dpkg-dist,}
rm root/etc/dpkg/dpkg.cfg.d/99mmdebstrap

file etc/hostname <<<localhost
file etc/hosts <<<$'127.0.0.1 localhost\n::1 localhost'
file etc/fstab <<<'LABEL=root / ext4 defaults,x-systemd.growfs 0 0'
file etc/repart.d/root.conf <<<$'[Partition]\nType=root'
file etc/systemd/network/10-uplink.network <<<$'[Match]\nDriver=virtio_net\n\n[Network]\nDHCP=ipv4\nIPv6AcceptRA=no\nLinkLocalAddressing=no'
# Otherwise systemd-networkd removes the routes to other nodes' pods.
file etc/systemd/networkd.conf.d/hostel.conf <<<$'[Network]\nManageForeignRoutes=no'
file etc/systemd/system/hostel-node.service.d/console.conf <<<$'[Service]\nStandardOutput=journal+console'
# Nothing may update a node behind its pool's back. The rest only slows a boot down.
chroot root systemctl --quiet mask {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,xfs_scrub_all}.timer \
    {e2scrub_reap,grub-common,ldconfig,systemd-binfmt,systemd-firstboot,systemd-journal-catalog-update}.service ssh.socket
file etc/ssh/sshd_config.d/ignition.conf <<<'AuthorizedKeysFile .ssh/authorized_keys .ssh/authorized_keys.d/ignition'
# An RSA host key takes a minute to make under emulation.
file etc/systemd/system/sshd-keygen.service.d/ed25519.conf <<<$'[Service]\nExecStart=\nExecStart=ssh-keygen -q -t ed25519 -N "" -f /etc/ssh/ssh_host_ed25519_key'
file etc/sudoers.d/core 440 <<<'core ALL=(ALL) NOPASSWD: ALL'
chroot root useradd --create-home --password '*' --shell /bin/bash core
ln -sf ../run/systemd/resolve/stub-resolv.conf root/etc/resolv.conf
# Each machine makes its own at the first boot.
rm -f root/etc/machine-id root/var/lib/dbus/machine-id root/etc/ssh/ssh_host_*

# Debian's helper refuses kernel arguments. The agent applies them, and can fall back if they do not boot.
file usr/lib/dracut/modules.d/30ignition/ignition-kargs-helper.sh 755 <<<'#!/bin/sh'
# Debian's Ignition insists on SELinux labels, which this system does not use. So its setfiles is `true`.
file etc/selinux/config <<<$'SELINUX=disabled\nSELINUXTYPE=none'
file etc/dracut.conf.d/hostel.conf <<'END'
hostonly=no
compress=zstd
dracutmodules="base bash dracut-systemd fs-lib ignition mdraid rootfs-block systemd systemd-initrd systemd-journald systemd-networkd systemd-udevd udev-rules"
drivers="virtio_pci virtio_blk virtio_net qemu_fw_cfg ext4 xfs raid0 raid1 vfio-pci"
install_items+=" /usr/sbin/mdadm /etc/mke2fs.conf "
END
for modules in root/usr/lib/modules/*; do
    version=${modules##*/}
    # shellcheck disable=SC2016
    unshare --mount --pid --fork sh -c 'mount -t proc proc root/proc && mount --rbind /dev root/dev &&
        chroot root dracut --quiet --force --include /bin/true /usr/sbin/setfiles "/boot/initrd.img-$0" "$0"' "$version"
    [[ $version == *-rt-* ]] || default=$version
done

# This menu lasts until the agent or a package first runs update-grub.
# A kernel that panics reboots: under emulation, one with several CPUs now and then does.
arguments="console=ttyS0,115200 panic=10"
file etc/default/grub.d/10-image.cfg <<END
GRUB_TIMEOUT=0
GRUB_TERMINAL=serial
GRUB_CMDLINE_LINUX="$arguments"
GRUB_CMDLINE_LINUX_DEFAULT=quiet
GRUB_TOP_LEVEL=/boot/vmlinuz-$default
END
file boot/grub/grub.cfg <<END
if [ ! -f /etc/.ignition-result.json ]; then
    set first_boot="ignition.firstboot ignition.platform.id=qemu rd.neednet=1 ip=dhcp systemd.journald.forward_to_console=1"
fi
linux /boot/vmlinuz-$default root=LABEL=root rw $arguments quiet \$first_boot
initrd /boot/initrd.img-$default
boot
END
cp -r root/usr/lib/grub/i386-pc root/boot/grub/
chroot root grub-editenv /boot/grub/grubenv create
chroot root grub-mkimage --format=i386-pc --prefix='(hd0,gpt2)/boot/grub' --output=/tmp/core.img biosdisk part_gpt ext2

truncate --size="${DISK_MIB}M" root/tmp/disk.raw
chroot root sgdisk --new="1:$CORE_START:$((ROOT_START - 1))" --typecode=1:ef02 \
    --new="2:$ROOT_START:+$((DISK_MIB - 4))M" --typecode=2:8304 --change-name=2:root /tmp/disk.raw
mv root/tmp/{disk.raw,core.img} .
mke2fs -q -t ext4 -L root -d root -E "offset=$((ROOT_START * 512))" disk.raw "$((DISK_MIB - 4))M"

# What grub-install would do to a device: the boot sector names the core image's first sector, and that the rest.
put() { dd of=disk.raw oflag=seek_bytes seek="$1" conv=notrunc status=none; }
sector() { printf '%b' "$(printf '\\x%02x\\x%02x' $(($1 % 256)) $(($1 / 256)))"; }
head -c 440 root/usr/lib/grub/i386-pc/boot.img | put 0
sector "$CORE_START" | put $((0x5c))
put $((CORE_START * 512)) <core.img
sector $((CORE_START + 1)) | put $((CORE_START * 512 + 0x1f4))
rm -rf root core.img
