#!/bin/sh
# Written by hostel. It ends GRUB's menu with the script that chooses the pool's kernel.
set -e
# shellcheck disable=SC1091,SC2154 # grub-mkconfig provides the library and the variables
. "$pkgdatadir/grub-mkconfig_lib"

disk=$(grub_get_device_id "$GRUB_DEVICE")
newest=$(find /boot -maxdepth 1 -name 'vmlinuz-*' \( -name '*-rt-*' -o -name '*-realtime' \) | sort -V | tail -n 1)
case $GRUB_DISABLE_SUBMENU in
y | true) menu= ;;
*) menu="gnulinux-advanced-$disk>" ;;
esac

cat <<END
set hostel_real_time='${menu}gnulinux-${newest#/boot/vmlinuz-}-advanced-$disk'
if [ -f \$prefix/hostel.cfg ]; then
    source \$prefix/hostel.cfg
fi
END
